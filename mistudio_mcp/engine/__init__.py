"""All that touches a model: passes, SAE arithmetic and interventions."""
