"""`octavo run-batch`: a file of requests in OpenAI's batch format, in; a file of results, out."""

from octavo.batch.results import BatchTotals
from octavo.batch.run import run_batch

__all__ = ["BatchTotals", "run_batch"]
