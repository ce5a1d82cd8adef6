def pytest_addoption(parser):
    parser.addoption(
        "--compile-all",
        action="store_true",
        help="compile every sample of the op database, not a seeded subset",
    )
    parser.addoption(
        "--inductor-tenth",
        action="store_true",
        help="compile a seeded tenth of the op database on Inductor",
    )
    parser.addoption(
        "--triton-all",
        action="store_true",
        help="run and compile the Triton kernels in every dtype and regime, not a quick part",
    )
