# Before any test module: some of verl 0.7's import vLLM, which then settles on a platform for good.
import support.vllm_stand_in  # noqa: F401
