"""What the vLLM plug-in costs a server. vLLM is not needed: its buffers are stood in for."""
