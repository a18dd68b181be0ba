"""Print what TensorFlow and Horovod say about this host, as JSON. It may crash, so it runs as a child."""

import importlib.util
import json

from hvdtrain.errors import HvdtrainError
from hvdtrain.exchange.nccl import library


def main() -> None:
    import tensorflow as tf

    details = tf.config.experimental.get_device_details
    gpus = [details(gpu).get("device_name", gpu.name) for gpu in tf.config.list_physical_devices("GPU")]
    # Each answer is printed before the next trial, which can take the process down.
    print(json.dumps({"gpus": gpus, "computes": False}), flush=True)
    # TensorFlow lists a GPU even if cuDNN no longer supports it, or if XLA cannot find CUDA's compiler.
    images = tf.ones([2, 4, 4, 8])
    assert tf.nn.conv2d(images, tf.ones([3, 3, 8, 8]), 1, "VALID").numpy().max() == 72
    assert tf.function(tf.exp, jit_compile=True, autograph=False)(images).numpy().max() > 2
    print(json.dumps({"computes": True}), flush=True)
    if gpus:
        try:
            library.load()
        except HvdtrainError as error:
            print(json.dumps({"nccl_problem": str(error)}), flush=True)
    if importlib.util.find_spec("horovod"):
        import horovod.tensorflow as hvd

        print(json.dumps({"horovod_nccl": bool(hvd.nccl_built())}), flush=True)


if __name__ == "__main__":
    main()
