"""`attention`: dense attention with masks, sequences and changes to the scores."""
