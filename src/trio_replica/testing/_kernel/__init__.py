"""The simulated machines and their network: hosts, ports, connections and time."""
