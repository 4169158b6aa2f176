"""`sapwood predict`: labels each row of a file with a trained model's reply."""
