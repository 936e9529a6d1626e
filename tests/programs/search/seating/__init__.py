"""The searches of automatic ranks and spares. They add to those without a clock."""
