"""What all pictures share."""

import threading

INK, MUTED, BLUE, RED = "#1c2430", "#5d6773", "#0b4f8a", "#cc3d2e"
DRAWING = threading.Lock()
"""matplotlib shares its font objects between threads."""
