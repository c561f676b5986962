def pytest_addoption(parser):
    parser.addoption("--record", action="store_true", help="rewrite recorded.jsonl, which the fast tests replay")
