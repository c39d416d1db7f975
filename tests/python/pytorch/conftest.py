import pytest
import torch

torch.set_num_threads(1)  # OpenMP's threads would not survive the tests' forks.


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a real GPU")
    return request.param
