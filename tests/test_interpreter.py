import interpreter
import pytest
from kernel_cases import INTERPRETED, ON_GPU


@pytest.mark.skipif(INTERPRETED or ON_GPU, reason="the tests marked `kernels` run in this process")
def test_kernels_and_whole_samples_pass_in_the_interpreter():
    process, output = interpreter.start()
    process.wait()
    output.seek(0)
    text = output.read()
    assert process.returncode == 0, text[-8000:]
    assert int(text.split(" passed")[0].split()[-1]) > 80
