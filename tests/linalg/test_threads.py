from threadpoolctl import threadpool_info, threadpool_limits

from sparselmm.linalg.resources import one_thread, threads_for


def threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_the_users_threads_return_when_the_last_of_overlapping_fits_ends():
    with one_thread():
        pass  # loads every library first
    with threadpool_limits(2, "blas"):
        first, second = one_thread(), one_thread()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert threads() == {1}
        with threads_for(1e12):
            assert threads() == {2}
        with threads_for(1e3):
            assert threads() == {1}
        second.__exit__(None, None, None)
        assert threads() == {2}
