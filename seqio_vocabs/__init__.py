from seqio_vocabs.vocabularies.loading import load
