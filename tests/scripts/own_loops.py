"""Scripts with a loop of their own. Each returns the numbers that must be those of plain `python`."""

import glob
import tempfile
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

X = np.random.default_rng(0).normal(size=(20, 6)).astype("float32")
Y = np.tanh(X[:, :2] - X[:, 2:4])
#: By a script's name, the script and the names of its functions that must be shared.
LOOPS = {}


def sharing(*names):
    def register(script):
        LOOPS[script.__name__.replace("_", " ")] = script, set(names)
        return script

    return register


def batches(rows=7):
    return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(len(X)).batch(rows)


def network(*middle, outputs=2):
    return keras.Sequential([keras.Input((6,)), layers.Dense(16, "tanh"), *middle, layers.Dense(outputs)])


def trainer(model, optimizer=None, noise=0.0):
    """A step that is no tf.function yet."""
    optimizer = optimizer or keras.optimizers.SGD(0.1, momentum=0.5)
    optimizer.build(model.trainable_variables)

    def step(x, y):
        x += tf.random.normal(tf.shape(x), stddev=noise) if noise else 0
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x, training=True) - y))
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        return loss

    return step


def gan():
    dense = layers.Dense(16, use_bias=False)
    generator = keras.Sequential([keras.Input((3,)), dense, layers.BatchNormalization(), layers.Dense(6)])
    critic, optimizers = network(layers.Dropout(0.3), outputs=1), [keras.optimizers.Adam(0.01) for _ in "gc"]

    def update(model, optimizer, real):
        with tf.GradientTape() as tape:
            fake = critic(generator(tf.random.normal([12, 3]), training=True), training=True)
            loss = tf.reduce_mean(tf.nn.softplus(fake if model is critic else -fake))
            loss += tf.reduce_mean(tf.nn.softplus(-critic(real, training=True))) if model is critic else 0
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    return generator, critic, optimizers, update


@sharing("step", "generator_step", "sample")
def adversaries_that_draw_their_batch():
    generator, critic, optimizers, update = gan()

    @tf.function
    def step(real):
        return update(critic, optimizers[1], real), update(generator, optimizers[0], real)

    @tf.function
    def generator_step():
        return update(generator, optimizers[0], None)

    @tf.function
    def sample():
        return generator(tf.random.uniform([9, 3]))

    losses = [(step(x), generator_step()) for _ in range(2) for x, _ in batches(12)]
    return losses, sample(), sample(), generator.get_weights(), critic.get_weights()


@sharing("step")
def a_critic_that_steps_in_a_loop():
    generator, critic, optimizers, update = gan()
    for model, optimizer in zip((generator, critic), optimizers, strict=True):
        optimizer.build(model.trainable_variables)

    @tf.function
    def step(real):
        """The last batch norm needs nothing from the loop, and still must not overtake those within it."""
        for _ in tf.range(2):
            update(critic, optimizers[1], real)
        return update(generator, optimizers[0], real)

    return [step(X[:12]) for _ in range(4)], critic.get_weights()


@sharing("accumulate", "evaluate")
def accumulating_and_evaluating():
    model, optimizer, error = network(), keras.optimizers.Adam(0.01), keras.metrics.MeanAbsoluteError()
    totals = [tf.Variable(tf.zeros_like(each), trainable=False) for each in model.trainable_variables]

    @tf.function
    def accumulate(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(model(x) - y))
        for total, gradient in zip(totals, tape.gradient(loss, model.trainable_variables), strict=True):
            total.assign_add(gradient)

    @tf.function
    def update():
        optimizer.apply([each / len(X) for each in totals], model.trainable_variables)
        for total in totals:
            total.assign(tf.zeros_like(total))

    @tf.function
    def evaluate(x, y):
        predictions = model(x)
        error.update_state(y, predictions)
        return {"predictions": predictions, "best": tf.argmax(predictions, 1), "nothing": None}

    results = []
    for _ in range(2):
        assert [accumulate(*each) for each in batches(10)] == [None] * 2
        update()
        error.reset_state()
        scores = evaluate(X, Y)
        assert scores.pop("nothing") is None
        results += [scores, error.result()]
    return results, model.get_weights()


@sharing("step")
def methods_and_arguments_of_every_kind():
    traces = []

    class Learner(tf.Module):
        weight = None

        @tf.function
        def step(self, batch, rate, scale, *, twice=False, class_weights=(1.0, 1.0), note=None):
            traces.append(twice)
            if self.weight is None:
                self.weight = tf.Variable(tf.random.normal([6, 2]))
            with tf.GradientTape() as tape:
                errors = tf.matmul(batch["x"], self.weight) - batch["y"]
                loss = tf.reduce_mean(tf.square(errors) * class_weights) * tf.cast(scale, tf.float32)
            if loss > 0.1:
                self.weight.assign_sub(rate * (1 + twice) * tape.gradient(loss, self.weight))
            rate.assign(rate * 0.9)
            return loss, tf.strings.length(note)

    learner, rates, batch = Learner(), [tf.Variable(0.1), tf.Variable(0.05)], {"x": X, "y": Y}
    more = {"class_weights": tf.constant([1.0, 3.0]), "note": tf.constant("a text")}
    losses = [
        learner.step(batch, rates[i % 2], tf.constant(1 + i / 9, tf.float64), twice=i > 2, **more)
        for i in range(5)
    ]
    return losses, learner.weight, rates, traces, learner.step.experimental_get_tracing_count()


@sharing("step")
def a_signature_with_rows_too_few_and_enough():
    train = trainer(model := network(), noise=0.5)

    @tf.function(input_signature=[tf.TensorSpec([None, 6]), tf.TensorSpec([None, 2])])
    def step(x, y):
        order = tf.random.shuffle(tf.range(tf.shape(x)[0]))
        return train(x + 0.1 * tf.gather(x, order), y), order

    results = [step(X[:rows], Y[:rows]) for rows in (7, 9, 5, 2, 20, 1, 8)]
    tf.random.set_seed(0)
    results.append(step(X, Y))
    with pytest.raises(TypeError, match="Can not cast"):
        step(tf.zeros([4, 5]), Y[:4])
    return results, model.get_weights()


@sharing("step")
def a_signature_that_begins_with_one_row():
    step = tf.function(trainer(model := network(), noise=0.5)).get_concrete_function(
        tf.TensorSpec([None, 6]), tf.TensorSpec([None, 2])
    )
    return [step(X[:rows], Y[:rows]) for rows in (1, 9, 9, 6, 2)], model.get_weights()


@sharing("step")
def compiled_by_xla():
    step = tf.function(trainer(model := network(layers.Dropout(0.2))), jit_compile=True)
    return [step(*each) for _ in range(2) for each in batches(10)], model.get_weights()


@sharing("step", "whole")
def data_that_the_function_holds():
    train = trainer(model := network())
    inputs, labels = tf.constant(X), tf.constant(Y)

    @tf.function
    def step():
        rows = tf.random.shuffle(tf.range(len(X)))[:8]
        return train(tf.gather(inputs, rows), tf.gather(labels, rows))

    @tf.function
    def whole():
        return train(tf.constant(X), Y)

    return [each() for each in (step, whole) * 2], model.get_weights()


@sharing("one", "several", "the_rest")
def iterators():
    train = trainer(model := network(), noise=0.1)

    @tf.function
    def one(iterator):
        return train(*next(iterator))

    @tf.function
    def several(iterator, count):
        losses = tf.TensorArray(tf.float32, count)
        for index in tf.range(count):
            losses = losses.write(index, train(*next(iterator)))
        return losses.stack()

    @tf.function
    def the_rest(iterator):
        total = 0.0
        for x, y in iterator:
            total += train(x, y)
        return total

    iterator = iter(batches().repeat(3))
    results = [one(iterator), one(iterator), several(iterator, tf.constant(3)), the_rest(iterator)]
    with pytest.raises(tf.errors.OutOfRangeError):
        one(iterator)
    return results, one(iter(batches())), the_rest(iter(batches(9))), model.get_weights()


@sharing("epoch", "until")
def data_sets():
    train = trainer(model := network(), keras.optimizers.Adam(0.01), noise=0.1)
    data, seen = batches(9), tf.Variable(0)

    @tf.function
    def epoch(dataset):
        total, last = 0.0, tf.zeros([2])
        for x, y in dataset:
            total += train(x, y)
            last += tf.random.shuffle(y)[0]
            seen.assign_add(len(x))
        return total / tf.cast(seen, tf.float32), last

    @tf.function
    def until(steps):
        for number, (x, y) in data.repeat().enumerate():
            if number == steps:
                break
            train(x, y)

    results = [epoch(data), epoch(data)]
    until(tf.constant(4, tf.int64))
    return results, epoch(data), model.get_weights()


@sharing("distributed_step", "scores", "epoch")
def written_for_a_strategy():
    strategy = tf.distribute.MirroredStrategy()
    with strategy.scope():
        model, optimizer, error = network(), keras.optimizers.SGD(0.1), keras.metrics.Mean()
    data = strategy.experimental_distribute_dataset(batches(10))

    def step(x, y):
        with tf.GradientTape() as tape:
            errors = tf.reduce_sum(tf.square(model(x + tf.random.normal(tf.shape(x))) - y), 1)
            loss = tf.nn.compute_average_loss(errors, global_batch_size=10)
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        error.update_state(errors)
        return tf.distribute.get_replica_context().all_reduce("SUM", loss)

    @tf.function
    def distributed_step(batch):
        return strategy.reduce("SUM", strategy.run(step, batch), axis=None)

    @tf.function
    def scores(batch):
        rows = strategy.run(model, batch[:1])
        return strategy.reduce("MEAN", rows, axis=0), strategy.gather(rows, 0)

    @tf.function
    def epoch(dataset):
        total = 0.0
        for batch in dataset:
            total += strategy.reduce("SUM", strategy.run(step, batch), axis=None)
        return total

    results = [(distributed_step(each), scores(each)) for each in data]
    made = strategy.distribute_datasets_from_function(lambda context: batches(10))
    return (
        results,
        epoch(data),
        epoch(data),
        distributed_step(next(iter(made))),
        error.result(),
        model.get_weights(),
    )


@sharing("step")
def printing_and_summaries():
    train = trainer(model := network())
    with tempfile.TemporaryDirectory() as folder:
        writer, called = tf.summary.create_file_writer(folder), []

        @tf.function
        def step(x, y, number):
            loss = train(x, y)
            tf.print(loss, tf.shape(x)[0], output_stream=f"file://{folder}/printed")
            tf.py_function(lambda rows: called.append(rows.numpy()), [model(x)], [])
            with writer.as_default():
                tf.summary.write("loss", loss, number)

        for number, batch in batches(10).repeat(2).enumerate():
            step(*batch, number)
        writer.close()
        events = tf.compat.v1.train.summary_iterator(*glob.glob(f"{folder}/events*"))
        written = [(x.step, tf.make_ndarray(each.tensor)) for x in events for each in x.summary.value]
        assert len(written) == 4
        return np.loadtxt(f"{folder}/printed"), written, called


@sharing("step", "predict")
def exporting_and_calls_that_must_stay_plain():
    model, traces = network(layers.BatchNormalization()), []
    module, train = tf.Module(), trainer(model)
    module.weights = [each.value for each in model.variables]

    @tf.function
    def predict(x):
        traces.append(1)
        return model(x)

    @tf.function
    def step(x, y):
        return train(x, y) + tf.reduce_sum(predict(x))

    x, y = tf.constant(X), tf.constant(Y)
    results = [step(x, y), predict(x), predict.get_concrete_function(x)(x), len(traces)]
    with tf.GradientTape() as tape:
        tape.watch(x)
        total = tf.reduce_sum(predict(x) ** 2)
    results += [tape.gradient(total, x), predict(x)]
    thread = threading.Thread(target=lambda: results.append(step(x, y)))
    thread.start()
    thread.join()
    module.predict = predict
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(module, folder, predict.get_concrete_function(tf.TensorSpec([None, 6])))
        loaded = tf.saved_model.load(folder)
    return results, step(x, y), loaded.predict(x), loaded.signatures["serving_default"](x=x[:3])


@sharing("step")
def between_fits_and_in_their_callbacks():
    model = network()
    model.compile(keras.optimizers.SGD(0.1, momentum=0.5), "mse")
    step, losses = tf.function(trainer(model, model.optimizer)), []
    callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: losses.append(step(X, Y)))
    losses.append(step(X, Y))
    model.fit(X, Y, 10, 2, verbose=0, callbacks=[callback], shuffle=False)
    return losses, step(X, Y), model.predict(X, verbose=0)


@sharing("step")
def texts_and_ragged_tensors():
    words = layers.TextVectorization(vocabulary=list("abcdef"), output_sequence_length=6)
    train = trainer(model := network())

    @tf.function
    def step(texts, numbers):
        return train(tf.cast(words(texts), tf.float32) / 8, numbers.to_tensor(shape=[None, 2]))

    batch = tf.constant(["a b", "c", "d e f"] * 3), tf.ragged.constant([[1.0], [2.0, 3.0], []] * 3)
    return step(*batch), step(*batch), model.get_weights()


@sharing("step")
def keras_2():
    import tf_keras

    tf_keras.utils.set_random_seed(0)
    old = tf_keras.layers
    stack = [old.Reshape((3, 2, 1)), old.Conv2D(8, 2, use_bias=False), old.BatchNormalization(momentum=0.5)]
    model = tf_keras.Sequential([*stack, old.Dropout(0.2), old.Flatten(), old.Dense(2)])
    optimizers, error = (
        (tf_keras.optimizers.Adam(0.01), tf_keras.optimizers.legacy.SGD()),
        tf_keras.metrics.Mean(),
    )

    @tf.function
    def step(x, y):
        for optimizer in optimizers:
            with tf.GradientTape() as tape:
                loss = tf_keras.losses.MeanSquaredError()(y, model(x, training=True))
            optimizer.minimize(loss, model.trainable_variables, tape=tape)
        return error(loss)

    return [step(*each) for _ in range(2) for each in batches(10)], model.get_weights()
