"""`python -m nlnet.runtime.tpu_worker`: TensorFlow's server, which each host of a slice runs."""

from nlnet.runtime import hardware, startup

PORT = 8470


def main() -> None:
    startup.prepare_tensorflow()
    import tensorflow as tf

    if hardware.tpu_version() == "v6e":
        # TensorFlow's own script fails on v6e, whose runtime finds the other hosts by itself.
        tf.distribute.Server({"tpu_worker": [f"localhost:{PORT}"]}, protocol="grpc").join()
    else:
        from tensorflow.python.tools import grpc_tpu_worker

        grpc_tpu_worker.run()


if __name__ == "__main__":
    main()
