"""History, ranking policy and logs. Nothing here imports a framework or torch."""
