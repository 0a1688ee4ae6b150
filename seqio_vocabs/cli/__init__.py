"""The command line: one file per command. They import TensorFlow only when they run, so that help is quick."""
