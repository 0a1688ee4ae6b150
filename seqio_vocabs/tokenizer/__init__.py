"""`Tokenizer`, and the engines that run it without TensorFlow."""
