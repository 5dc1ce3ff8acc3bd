import json
import sys

import pytest
import under_a_cap
from forked import python


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on memory")
def test_input_past_a_limit_is_refused_and_input_within_it_is_prepared_in_2_gib():
    results = json.loads(python(under_a_cap.__file__, timeout=240).stdout.splitlines()[-1])
    within = {name: results.pop(name) for name in ("long text", "wide table", "distinct keys")}
    assert within == {"long text": [11, 0], "wide table": 15_000, "distinct keys": 15_000}
    assert results.pop("chat at the limit") == [0, 0]
    assert {name: result for name, result in results.items() if "larger than 64 MiB" not in str(result)} == {}
    assert results["parquet"].startswith("a.parquet row 1:") and results["lines"].startswith("a.jsonl.gz:2:")
