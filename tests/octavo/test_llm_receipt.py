from octavo import LLM, SamplingParams
from tests.support.checkpoints import write_checkpoint
from tests.support.driving import random_prompts

SETTINGS = {"device": "cpu", "kernel_check": "off", "block_size": 4, "max_model_len": 100}
SETTINGS |= {"num_gpu_blocks_override": 26, "kv_offloading_size": 0.125}


def test_a_receipt_tells_the_pools_tokens_from_host_memorys(tmp_path):
    def counts(prompt):
        [result] = llm.generate([prompt], SamplingParams(max_tokens=1), use_tqdm=False)
        receipt = result.outputs[0].receipt
        return result.num_cached_tokens, receipt.restored_tokens, receipt.transferred_tokens

    first, *others = random_prompts([81, 99, 99])
    with LLM(str(write_checkpoint(tmp_path)), **SETTINGS) as llm:
        assert [counts(each) for each in (first, *others)] == [(0, 0, 0)] * 3
        assert counts(first) == (80, 80, 0)
        assert counts(first) == (80, 0, 0)
