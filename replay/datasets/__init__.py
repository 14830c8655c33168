"""A dataset is a folder of whole episodes, which is written, checked and read here."""
