"""Moving bytes: the seam that `testing` replaces, and real TCP and TLS behind it."""
