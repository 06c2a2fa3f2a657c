"""ONNX's protobuf messages, in binary and as text."""
