"""Recovery for a map-style dataset, where a sample can be tried alone and left out."""
