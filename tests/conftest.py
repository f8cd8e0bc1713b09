import os

# Triton's kernels run on the CPU in tests. It reads this as it is imported, which torch may do.
os.environ["TRITON_INTERPRET"] = "1"


def pytest_configure(config):
    # The interpreter computes in numpy, which remarks on the infinities that kernels rely on.
    config.addinivalue_line("filterwarnings", "ignore::RuntimeWarning:triton.runtime.interpreter")
