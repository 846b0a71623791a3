"""Results, and the reports made of them. Nothing here imports torch."""
