"""Models, SAEs and datasets: registering, training, listing and deleting them."""
