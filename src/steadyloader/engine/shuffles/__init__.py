"""Give the shuffle buffer of a Hugging Face stream a state, which the library's own leaves out."""
