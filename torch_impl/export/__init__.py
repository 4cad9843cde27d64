"""Export to other runtimes: CTranslate2, and the ONNX graphs of the CPU decoder. Imported only when exporting."""
