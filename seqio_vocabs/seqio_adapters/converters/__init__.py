"""SeqIO's feature converters, in tf.data."""
