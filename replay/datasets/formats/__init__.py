"""Other people's formats, to and from episodes."""
