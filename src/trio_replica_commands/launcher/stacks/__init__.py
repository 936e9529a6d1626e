"""Where each child is in its code: asking its Python processes, and comparing the answers."""
