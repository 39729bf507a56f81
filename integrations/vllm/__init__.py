"""vLLM, as verl runs it. See docs/vllm.md."""
