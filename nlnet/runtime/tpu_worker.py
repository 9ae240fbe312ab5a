"""`python -m nlnet.runtime.tpu_worker`: TensorFlow's server, which each host of a slice runs."""

from nlnet.runtime import hardware, startup

PORT = 8470


def main() -> None:
    startup.prepare_tensorflow()
    import tensorflow as tf
    from tensorflow.python.tools import grpc_tpu_worker

    # TensorFlow's table of slices lacks v6e, whose runtime finds the other hosts by itself.
    if hardware.tpu_version() != "v6e":
        grpc_tpu_worker.setup_env_vars()
    server = tf.distribute.Server({"tpu_worker": [f"localhost:{PORT}"]}, protocol="grpc")
    print(f"Serving this host's TPU on port {PORT}", flush=True)  # The launcher waits for this.
    server.join()


if __name__ == "__main__":
    main()
