"""The pages, on two hosts in a sealed network."""
