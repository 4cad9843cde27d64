"""The sample corpus, the catalogue of public corpora, and the bundled model."""
