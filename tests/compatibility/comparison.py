"""Compare current results with those of the release, and allow only added fields."""


def assert_matches_release(actual, expected, path="result"):
    """Assert equality, except that a dict in `actual` may have additional keys."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key, item in expected.items():
            assert key in actual, f"{path} lacks the key {key!r}"
            assert_matches_release(actual[key], item, f"{path}[{key!r}]")
    elif isinstance(expected, list) and isinstance(actual, list):
        for index, (actual_item, item) in enumerate(zip(actual, expected, strict=False)):
            assert_matches_release(actual_item, item, f"{path}[{index}]")
        assert len(actual) == len(expected), f"{path} has {len(actual)} items, not {len(expected)}"
    else:
        assert actual == expected, f"{path} is {actual!r}, but the release gave {expected!r}"


def assert_studies_match(actual_studies, expected_studies):
    assert actual_studies.keys() == expected_studies.keys()
    assert_matches_release(actual_studies, expected_studies, "studies")
