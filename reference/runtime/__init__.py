"""Runtime support for both twins: the model directory, the tokenizer, file and console I/O."""
