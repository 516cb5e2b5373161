"""What a fit leaves: the recipe, the sums with their ledger, the solved model and its file."""
