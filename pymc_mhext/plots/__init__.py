"""Pictures of a run. Nothing here imports a plotting library until it draws."""
