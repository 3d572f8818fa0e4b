"""Pictures and write-ups of a circuit. Labels and corpus text are data, and show as typed in all of them."""
