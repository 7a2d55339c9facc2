import json
import re
import shlex
import subprocess

import pytest

from tests.support.programs import find_program
from tests.support.services import Cluster, wait_for


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "field"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "embeddings"),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "results"),
    ],
)
def test_the_call_that_serve_prints_suits_the_models_task(model, field):
    with Cluster() as cluster:
        server = cluster.serve(model).ready()
        printed = wait_for(lambda: re.search(r"grpcurl (.*)", server.log))
        reply = subprocess.check_output([find_program("grpcurl"), *shlex.split(printed[1])])
        assert json.loads(reply)[field]
