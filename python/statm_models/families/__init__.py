"""A folder for each family of models. Its `family.py` holds the record that the registry lists."""
