"""Read and write trial results as CSV and JSON Lines files."""
