"""Each file here does one thing that a user can ask for, such as training or evaluating."""
