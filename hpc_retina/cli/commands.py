"""The commands as typed functions, for editors and `help()`.

`make generated` writes this file from the settings' declarations. Do not edit it.
"""

# mypy: disable-error-code="empty-body"
# ruff: noqa: B006

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from hpc_retina.registry import UNSET, runs_command

if TYPE_CHECKING:
    from hpc_retina.cluster.status import JobStatus


@runs_command
def demo(*, out: str | Path = "hpc-retina-demo") -> Path:
    """Ingest, train, generate, enhance and segment on phantoms, with no data and no network.

    Returns `out`, and raises `UserError` for what you can put right.

    Args:
        out: The folder to write.
    """


@runs_command
def ingest(
    sources: str | Path | Sequence[str | Path],
    *,
    out: str | Path,
    dataset: str | Path | None = None,
    modality: Literal["fundus", "oct"] | None = None,
    labels: str | Path | Sequence[str | Path] = [],
    columns: str | Sequence[str] | dict[str, Any] = {},
    recode: str | Sequence[str] | dict[str, Any] = {},
    pattern: str | None = None,
    split_by_folder: bool = True,
    cohort: str | None = None,
    like: str | Path | None = None,
    patient_key: str | Path | None = None,
    size: int = 256,
    shard_size: int | None = None,
    axial_um: float | None = None,
    lateral_um: float | None = None,
    between_scans_um: float | None = None,
    um_per_degree: float | None = None,
    scan_pattern: Literal["line", "volume", "radial", "circle"] | None = None,
    scan_order: Literal["superior-first", "inferior-first", "TSNIT", "TINST", "NSTIN", "NITSN"]
    | None = None,
    by_folder: bool = False,
    workers: int | None = None,
    slurm: str | Path | None = None,
    wait: bool = False,
    dry_run: bool = False,
    nodes: int | None = None,
    gpus: int | None = None,
    cpus: int | None = None,
    memory: str | None = None,
    time: str | int | None = None,
    partition: str | None = None,
    account: str | None = None,
    qos: str | None = None,
) -> Path:
    """Make a set of fundus photographs or OCT scans, with their labels and a split by patient.

    Returns `out`, and raises `UserError` for what you can put right.

    Args:
        sources: Folders, zip or tar archives, split archives (train.zip.001) or single files.
        out: The folder to write. Repeating the command finishes or repairs it.
        dataset: A recipe that says where a dataset keeps its images, labels and masks: your own
            TOML file, or one of aptos, brset, chase-db1, ddr, deepdrid, drive, eyepacs, eyeq,
            fives, hrf, idrid, messidor, messidor-2, odir, refuge, stare; for OCT, heidelberg,
            duke-dme, mgu, nr206, rathke-circular.
        modality: What the files show (default: oct if they are in an OCT format, otherwise fundus).
        labels: Label tables with a row for each file: CSV files, workbooks, or folders or zips of
            them.
        columns: Which heading of your tables holds which column, as NAME=HEADING, such as
            file=Photo dr_grade=Diagnosis. Repeat a name if each eye has its own heading. In a list
            without a header, number the columns: file=1 dr_grade=2.
        recode: What your tables' or folders' codes mean, as COLUMN:CODE=MEANING, such as
            quality:1=good,0=reject dr_grade:5=unknown.
        pattern: A regular expression for files' names. Its first group is the patient, as in
            '^(.+?)_', and each named group becomes a column. With a slash it sees folders too:
            '(?P<dr_grade>[^/]+)/[^/]+$'.
        split_by_folder: Take the split from folders named train, val and test, unless a table or
            recipe gives it.
        cohort: A name for the numbering of patients that these files use, such as your clinic's.
            Equal ids in different cohorts are different people (default: the public dataset's
            name).
        like: A set that another tool has processed. The files are stored pixel for pixel, with that
            set's ids, fields of view and columns, so that `assess --input` can compare the two.
        patient_key: The secret key with which patient ids in files' headers are hashed (default:
            ~/.config/hpc-retina/patient.key).
        size: Side of the stored photographs in pixels.
        shard_size: Files per shard (default: 500, or fewer to keep a shard under 256 MB).
        axial_um: OCT: micrometres between rows, for files that do not state it.
        lateral_um: OCT: micrometres between columns, for files that do not state it.
        between_scans_um: OCT: micrometres between the B-scans of an even raster, for files that do
            not state it.
        um_per_degree: OCT: micrometres of retina in one degree, for E2E files, which give only
            angles. It is about 290 in a human eye of normal length.
        scan_pattern: OCT: how the B-scans lie, for files that do not state it (default: line, or
            volume if the distance between them is known).
        scan_order: OCT: where a raster starts, or the order in which a circle passes the quadrants,
            for files that do not state it.
        by_folder: OCT: stack the pictures in each folder into one volume, in the order of their
            numbers.
        workers: Total number of processes (default: one per GPU, and at least one per node).
        slurm: Submit to Slurm with this profile: a shipped name, such as cpu, or a TOML file.
        wait: Follow the Slurm job and exit with its result.
        dry_run: Check the inputs and print the plan and batch script; write nothing.
        nodes: Override the profile's number of nodes.
        gpus: Override the profile's GPUs per node.
        cpus: Override the profile's CPUs per node.
        memory: Override the profile's memory per node, such as 32G.
        time: Override the profile's time limit, such as 24:00:00.
        partition: Override the profile's partition.
        account: Override the profile's account.
        qos: Override the profile's quality of service.
    """


@runs_command
def train(
    method: str,
    *,
    data: str | Path | Sequence[str | Path],
    out: str | Path,
    preset: str | None = None,
    config: str | Path | None = None,
    init: str | Path | None = None,
    fold: str | None = None,
    checkpoint_minutes: float = 5,
    micro_batch: int | None = None,
    precision: Literal["auto", "float32", "bfloat16"] = "auto",
    loader_workers: int | None = None,
    compile: bool | None = None,
    track: Literal["wandb", "mlflow"] | None = None,
    plugin: str | Path | Sequence[str | Path] = [],
    where: str | Sequence[str] | dict[str, Any] = {},
    workers: int | None = None,
    slurm: str | Path | None = None,
    wait: bool = False,
    dry_run: bool = False,
    nodes: int | None = None,
    gpus: int | None = None,
    cpus: int | None = None,
    memory: str | None = None,
    time: str | int | None = None,
    partition: str | None = None,
    account: str | None = None,
    qos: str | None = None,
    images: int = UNSET,
    batch_size: int = UNSET,
    seed: int = UNSET,
    ema_halflife: float = UNSET,
    max_grad_norm: float | None = UNSET,
    validations: int = UNSET,
    size: int | None = UNSET,
    architecture: Literal["retina", "kaplan"] = UNSET,
    condition: str | None = UNSET,
    latent_size: int = UNSET,
    width: int = UNSET,
    depth: int = UNSET,
    detail_gain: float = UNSET,
    backbone: str | None = UNSET,
    discriminator_width: int = UNSET,
    discriminator_depth: int = UNSET,
    loss: Literal["relativistic", "logistic", "hinge"] = UNSET,
    penalty_weight: float = UNSET,
    penalty_interval: int = UNSET,
    resnet_features: bool = UNSET,
    resnet: str = UNSET,
    augment: Literal["none", "flips", "full"] | float = UNSET,
    generator_lr: float = UNSET,
    discriminator_lr: float = UNSET,
    adam_beta1: float = UNSET,
    kl_weight: float = UNSET,
    lr: float = UNSET,
    segmenter: str = UNSET,
    eyes: int = UNSET,
    patch_size: int = UNSET,
    l1_weight: float = UNSET,
    texture_weight: float = UNSET,
    growth_width: int = UNSET,
    tips: int = UNSET,
    background_width: int = UNSET,
    source: str | Sequence[str] | dict[str, Any] = UNSET,
    target: str | Sequence[str] | dict[str, Any] = UNSET,
    match_grades: bool = UNSET,
    colour_jitter: float = UNSET,
    generator: Literal["restoring", "relighting", "residual", "cyclegan"] = UNSET,
    widths: Sequence[int] = UNSET,
    attention: bool = UNSET,
    view: int = UNSET,
    knots: int = UNSET,
    critic_widths: Sequence[int] = UNSET,
    transport_cost: Literal["ms-ssim", "l1", "l2"] = UNSET,
    transport_weight: float = UNSET,
    colour_weight: float = UNSET,
    identity_weight: float = UNSET,
    paired_weight: float = UNSET,
    paired_loss: Literal["log", "relative"] = UNSET,
    random_faults: Literal["by-cause", "mixed"] = UNSET,
    degraded_copies: int = UNSET,
    standard_share: float = UNSET,
    detail_weight: float = UNSET,
    vessel_weight: float = UNSET,
    redness_weight: float = UNSET,
    cycle_weight: float = UNSET,
    optimizer: Literal["muon", "adam", "rmsprop"] = UNSET,
    schedule: Literal["cosine", "step", "linear"] = UNSET,
    critic_lr: float = UNSET,
    validation_images: int = UNSET,
    least_passthrough_db: float = UNSET,
    simulate_faults: bool = UNSET,
    network: Literal["dinov2", "resnet", "contrast"] = UNSET,
    tuned_blocks: int = UNSET,
    blocks: Sequence[int] = UNSET,
    weight_decay: float = UNSET,
    dropout: float = UNSET,
    balance: float = UNSET,
    masks: str | Sequence[str] = UNSET,
    flips: bool = UNSET,
    smoothing: float = UNSET,
    threshold: float | None = UNSET,
    cross_entropy_weight: float = UNSET,
    augmentation: float = UNSET,
    min_zoom: float = UNSET,
    max_zoom: float = UNSET,
    distractors: bool = UNSET,
    mask_gain: float = UNSET,
    appearance: Literal["network", "patches"] = UNSET,
    column_step: int | None = UNSET,
    coupling: float = UNSET,
    modes: int = UNSET,
    windows: int = UNSET,
    adaptation: float = UNSET,
    crop_columns: int = UNSET,
    lesion_share: float = UNSET,
    **plugin_settings: Any,
) -> Path:
    """Train a model on the train patients of one or more sets.

    Returns `out`, and raises `UserError` for what you can put right.

    Args:
        method: gan, vae, vessel-gan, enhancer, grader, segmenter, layers, or a plug-in's.
        data: The sets to train on.
        out: The folder to write. Repeating the command finishes or repairs it.
        preset: The preset that the method's settings start from (default: `default`, or with --init
            the settings of that run).
        config: A TOML file of settings, applied after the preset and before the flags.
        init: Fine-tune: start from the weights of this earlier run. Scores leave out its patients
            too.
        fold: Cross-validate: K/N, such as 2/5, holds out the Kth of N folds of the train and val
            patients. Test patients are in no fold.
        checkpoint_minutes: Minutes between checkpoints: the most training that a sudden crash can
            lose.
        micro_batch: To save memory, pass at most this many images at a time and accumulate their
            gradients.
        precision: Mixed precision for the networks. `auto` is bfloat16 where the GPU or CPU has it.
        loader_workers: DataLoader processes for each worker (default: its spare cores beside a GPU,
            and else 0).
        compile: Use torch.compile (default: on a recent GPU, for 5,000 steps or more, if it is
            faster).
        track: Also send the losses, validation measures and numeric settings to Weights & Biases or
            MLflow. Nothing else is sent (default: nothing is sent).
        plugin: A Python file that declares a method of your own. Repeat the flag for several files.
        where: Use only matching rows: COLUMN=VALUE[,VALUE]..., such as quality=good,usable
            split=test. The operators != < <= > >= work too, in quotes ('age>=50'), and leave out
            unknown values.
        workers: Total number of processes (default: one per GPU, and at least one per node).
        slurm: Submit to Slurm with this profile: a shipped name, such as cpu, or a TOML file.
        wait: Follow the Slurm job and exit with its result.
        dry_run: Check the inputs and print the plan and batch script; write nothing.
        nodes: Override the profile's number of nodes.
        gpus: Override the profile's GPUs per node.
        cpus: Override the profile's CPUs per node.
        memory: Override the profile's memory per node, such as 32G.
        time: Override the profile's time limit, such as 24:00:00.
        partition: Override the profile's partition.
        account: Override the profile's account.
        qos: Override the profile's quality of service.

    Settings of every method, whose defaults come from the preset:
        images: Length of training, in images seen. Raising it continues a finished run.
        batch_size: Global batch size: images per step, over all workers together.
        seed: Random seed for the initial weights, the order of the images and all noise.
        ema_halflife: Half-life, in images, of the exponential moving average (EMA) of the weights
            that is saved as the model. 0 turns the average off.
        max_grad_norm: Clip the norm of each optimiser's gradient to this value (default: no
            clipping).
        validations: How many times the run is validated and saves a grid of samples.

    Settings of gan:
        size: Side in pixels that the model trains at (default: the side of the set's images).
        architecture: `retina` is built for fundus photographs. `kaplan` is the published baseline.
        condition: A label column, such as dr_grade, whose classes `generate` can then be asked for.
        latent_size: Dimensions of the latent code.
        width: The generator's channels at its finest level. They double at each coarser one.
        depth: The generator's residual blocks at each level.
        detail_gain: How much the losses magnify fine detail, which is where the vessels are.
        backbone: DINOv2's weights, such as facebook/dinov2-small. With them, KID picks the best
            model.
        discriminator_width: The discriminator's channels at its finest level.
        discriminator_depth: The discriminator's residual blocks at each level.
        loss: The adversarial loss.
        penalty_weight: Gamma, the weight of the R1 and R2 penalties, at 64 px. It is scaled by the
            area.
        penalty_interval: Lazy regularisation: apply the gradient penalty once in this many steps.
        resnet_features: Add two discriminator heads that read a frozen ResNet-18's features (a
            projected GAN).
        resnet: ResNet-18's weights, as a name on Hugging Face or a folder.
        augment: Strength of the differentiable augmentation (DiffAugment) of the discriminator's
            input.
        generator_lr: The generator's peak learning rate.
        discriminator_lr: The discriminator's peak learning rate.
        adam_beta1: Adam's beta1, for the generator and the discriminator.

    Settings of vae:
        size: Side in pixels that the model trains at (default: the side of the set's images).
        architecture: `retina` is built for fundus photographs. `kaplan` is the published baseline.
        condition: A label column, such as dr_grade, whose classes `generate` can then be asked for.
        latent_size: Dimensions of the latent code.
        width: The generator's channels at its finest level. They double at each coarser one.
        depth: The generator's residual blocks at each level.
        detail_gain: How much the losses magnify fine detail, which is where the vessels are.
        backbone: DINOv2's weights, such as facebook/dinov2-small. With them, KID picks the best
            model.
        kl_weight: Weight of the KL term (beta) at 64 px; it is scaled by the area. More blurs the
            images.
        lr: The peak learning rate.

    Settings of vessel-gan:
        size: Side in pixels that the model trains at (default: the side of the set's images).
        condition: A label column whose classes `generate` can then be asked for. With dr_grade,
            eyes get lesions that fit their grade, with masks.
        segmenter: The run that finds the vessels of the images that have no vessel mask.
        eyes: The most train images that are traced and learnt from, spread evenly over the classes.
            Each worker holds 50 kB for each.
        patch_size: Side in pixels of the patches that the painter learns from.
        width: The painter's channels at its finest level.
        depth: The painter's convolutions at each of its four levels.
        discriminator_width: The discriminator's channels at its finest level.
        resnet: ResNet-18's weights, as a name on Hugging Face or a folder. It is frozen, and the
            discriminator reads its features.
        resnet_features: Let the discriminator read ResNet-18's features. Without them the texture
            is poorer.
        l1_weight: Weight of the L1 loss, which holds the painted vessels to their masks.
        texture_weight: Weight of the loss on the strength of each of ResNet-18's features in a
            patch.
        growth_width: The hidden units of the growth model.
        tips: How many steps of an eye's vessels the growth model learns from, each time it sees it.
        background_width: The channels of the background's VAE.
        latent_size: Dimensions of the background's latent code.
        kl_weight: Weight of the VAE's KL term (beta). More makes backgrounds plainer.
        generator_lr: The painter's peak learning rate.
        discriminator_lr: The discriminator's peak learning rate.
        lr: The peak learning rate of the growth model, the VAE and the models of traits and
            lesions.
        backbone: DINOv2's weights, such as facebook/dinov2-small. With them, KID picks the best
            model.

    Settings of enhancer:
        size: Side in pixels that the model trains at (default: the side of the set's images, and at
            most 256 for the `restoring` generator).
        source: The poor photographs, as a filter. With two sets, input=1 is the first of --data.
        target: The good photographs, as a filter.
        match_grades: Pair each source with a target of its DR grade, so that disease is not taken
            for a fault.
        augment: Random changes to training images. `full` adds crops and rotations to the flips.
        colour_jitter: How far the exposure and colour of good photographs are varied in training.
            Raise it for a model that must serve other cameras than its own.
        generator: `restoring` removes reflections, undoes blur and relights, and `relighting` only
            relights. The published `residual` and `cyclegan` can draw anything, and have no
            safeguards.
        widths: The generator's channels at each level, finest first.
        depth: Residual blocks on each side of each of the generator's levels; for `cyclegan`, in
            all.
        attention: Use efficient channel attention (ECA) in each of the generator's blocks.
        view: Side in pixels of the reduced view from which the generator judges the light.
        knots: Control points along each side of the generator's maps of light.
        critic_widths: The critic's channels after each halving of the image.
        transport_cost: How the distance of an enhanced photograph from its input is measured.
        transport_weight: Lambda: the weight of the transport cost, which keeps a photograph near
            its input.
        penalty_weight: Weight of the critic's gradient penalty.
        colour_weight: Weight of the loss for changing a poor photograph's mean colour.
        identity_weight: Weight of the identity loss, for changing a good photograph.
        paired_weight: Weight of the paired loss, for failing to restore good photographs degraded
            on the fly.
        paired_loss: The paired loss is the logarithm of the error, or its share of the degraded
            image's error.
        random_faults: `by-cause` makes a copy mainly hazy, dark or unevenly lit. `mixed` draws each
            fault apart.
        degraded_copies: How many degraded copies of each good photograph the paired loss uses.
        standard_share: The share of those copies that get the published degradation. The rest get
            random faults.
        detail_weight: In the identity and paired losses, the weight of fine detail relative to
            light.
        vessel_weight: In the paired loss, the weight of vessels that come out fainter than they
            were.
        redness_weight: In the paired loss, the weight of spots that come out redder than they were.
        cycle_weight: Weight of CycleGAN's cycle-consistency loss.
        optimizer: The optimiser. `muon` trains the generator's filters, and leaves other weights to
            Adam.
        schedule: The learning-rate schedule. From halfway, `step` is a tenth and `linear` falls to
            zero.
        generator_lr: The generator's peak learning rate. Muon uses five times this.
        critic_lr: The critic's peak learning rate.
        validation_images: The most good val images that each validation degrades and enhances.
        least_passthrough_db: The PSNR from their input that good photographs should keep. When the
            best model is chosen, each dB below this cancels a dB of gain.

    Settings of grader:
        size: Side in pixels that the model trains at (default: the side of the set's images).
        target: The label column to predict.
        simulate_faults: Learn quality without labels, from simulated faults on the set's sharpest
            photographs.
        network: `dinov2` builds on pretrained features. `resnet` (with channel attention) and
            `contrast` (a small network for image quality) start from random weights.
        backbone: DINOv2's weights: a name on Hugging Face, or a folder with a copy of its files.
        tuned_blocks: How many of DINOv2's last blocks are fine-tuned. With 0, features are computed
            once.
        width: Channels of the first layer of the `resnet` or `contrast` network.
        blocks: Bottleneck blocks in each of the ResNet's stages.
        lr: Peak learning rate of AdamW. It warms up, and then follows a cosine.
        weight_decay: Weight decay of AdamW.
        dropout: Dropout rate before the last layer.
        balance: Class weighting: 0 weights all images alike, and 1 weights all classes alike.

    Settings of segmenter:
        size: Side in pixels that the model trains at (default: the side of the set's images).
        masks: The masks to learn, such as vessels optic_disc (default: all the drawn ones).
            predicted_vessels also uses the predictions of a segmented set, where no mask was drawn.
        patch_size: Side of a training patch, in pixels at --size.
        width: Channels of the U-Net's finest level.
        depth: Levels of the U-Net. Each one more doubles how far it sees.
        flips: Predict the mean over four mirror images: slightly better, and four times slower.
        smoothing: Sigma in pixels of a Gaussian blur before predicting. About 0.5 helps a model
            that learnt from clean photographs to find faint vessels in noisy ones.
        threshold: The probability from which a pixel is in a mask (default: for each mask, the one
            with the best Dice on the validation patients).
        lr: Peak learning rate, of Muon for the filters and of AdamW for the other weights.
        weight_decay: Decoupled weight decay of the filters.
        cross_entropy_weight: Weight of the cross-entropy, beside the Dice loss.
        augmentation: Strength of the random changes of colour, contrast, sharpness and noise. Use 1
            for a model that must work on other cameras.
        min_zoom: The smallest random magnification of a training patch.
        max_zoom: The largest random magnification of a training patch.
        distractors: Paint lesions, light reflexes and choroidal vessels on the patches. Only for
            vessel masks.
        mask_gain: Multiplies the share of each pixel that a training mask covers. Above 1 it keeps
            vessels that are thinner than a pixel at --size.

    Settings of layers:
        appearance: The appearance model, which finds boundaries in the image: a U-Net, or the
            Gaussian patch model of Rathke et al., which is fitted in one step.
        column_step: Boundaries are sought in every so many columns, and interpolated between them
            (default: 4, or less for scans of under 448 columns).
        coupling: How strongly the shape prior pulls each column (the paper's alpha). Lower values
            follow the image more, and are slower.
        modes: Number of principal components of the training shapes in the shape prior.
        windows: Number of overlapping windows of a scan in which the shape prior can adapt to
            disease.
        adaptation: How far the shape prior can adapt in each window, in standard deviations of the
            training shapes. 0 turns adaptation off.
        width: Channels of the U-Net's finest level.
        depth: How many times the U-Net halves the rows.
        crop_columns: Width of a training crop, in columns. Its height follows from the retina's
            thickness.
        lesion_share: Share of the training crops that get a simulated lesion: drusen, a detachment,
            oedema, a macular hole or a shadow.
        lr: Peak learning rate of AdamW.
        weight_decay: Weight decay of AdamW.
    """


@runs_command
def tune(
    space: str | Path,
    *,
    data: str | Path | Sequence[str | Path],
    out: str | Path,
    trials: int | None = None,
    preset: str | None = None,
    images: int | None = None,
    size: int | None = None,
    batch_size: int | None = None,
    seed: int | None = None,
    backbone: str | None = None,
    trial_workers: int | None = None,
    checkpoint_minutes: float = 5,
    micro_batch: int | None = None,
    precision: Literal["auto", "float32", "bfloat16"] = "auto",
    loader_workers: int | None = None,
    compile: bool | None = None,
    track: Literal["wandb", "mlflow"] | None = None,
    plugin: str | Path | Sequence[str | Path] = [],
    where: str | Sequence[str] | dict[str, Any] = {},
    workers: int | None = None,
    slurm: str | Path | None = None,
    wait: bool = False,
    dry_run: bool = False,
    nodes: int | None = None,
    gpus: int | None = None,
    cpus: int | None = None,
    memory: str | None = None,
    time: str | int | None = None,
    partition: str | None = None,
    account: str | None = None,
    qos: str | None = None,
) -> Path:
    """Search a method's settings on validation patients, and write the best for `train`.

    Returns `out`, and raises `UserError` for what you can put right.

    Args:
        space: A TOML file, or enhancer-lambda, enhancer-architecture, gan, vae, layers or smoke.
        data: The sets to train on.
        out: The folder to write. Repeating the command finishes or repairs it.
        trials: How many trials there are in all. Raising it extends a finished search.
        preset: Override the space's base preset, such as with cpu.
        images: Override the length of a full trial.
        size: Override the side in pixels that trials train at.
        batch_size: Override the batch size.
        seed: Override the seed, which fixes each trial's training and the proposals.
        backbone: Override DINOv2's weights, for KID or a grader: a name on Hugging Face, or a
            folder.
        trial_workers: Override how many of the --workers train one trial together.
        checkpoint_minutes: Minutes between checkpoints: the most training that a sudden crash can
            lose.
        micro_batch: To save memory, pass at most this many images at a time and accumulate their
            gradients.
        precision: Mixed precision for the networks. `auto` is bfloat16 where the GPU or CPU has it.
        loader_workers: DataLoader processes for each worker (default: its spare cores beside a GPU,
            and else 0).
        compile: Use torch.compile (default: on a recent GPU, for 5,000 steps or more, if it is
            faster).
        track: Also send the losses, validation measures and numeric settings to Weights & Biases or
            MLflow. Nothing else is sent (default: nothing is sent).
        plugin: A Python file that declares a method of your own. Repeat the flag for several files.
        where: Use only matching rows: COLUMN=VALUE[,VALUE]..., such as quality=good,usable
            split=test. The operators != < <= > >= work too, in quotes ('age>=50'), and leave out
            unknown values.
        workers: Total number of processes (default: one per GPU, and at least one per node).
        slurm: Submit to Slurm with this profile: a shipped name, such as cpu, or a TOML file.
        wait: Follow the Slurm job and exit with its result.
        dry_run: Check the inputs and print the plan and batch script; write nothing.
        nodes: Override the profile's number of nodes.
        gpus: Override the profile's GPUs per node.
        cpus: Override the profile's CPUs per node.
        memory: Override the profile's memory per node, such as 32G.
        time: Override the profile's time limit, such as 24:00:00.
        partition: Override the profile's partition.
        account: Override the profile's account.
        qos: Override the profile's quality of service.
    """


@runs_command
def generate(
    run: str | Path,
    *,
    count: int,
    out: str | Path,
    seed: int = 0,
    mix: Literal["equal"] | str | Sequence[str] | dict[str, Any] = {},
    screen: bool = True,
    screen_poses: bool = True,
    shard_size: int = 1000,
    plugin: str | Path | Sequence[str | Path] = [],
    workers: int | None = None,
    slurm: str | Path | None = None,
    wait: bool = False,
    dry_run: bool = False,
    nodes: int | None = None,
    gpus: int | None = None,
    cpus: int | None = None,
    memory: str | None = None,
    time: str | int | None = None,
    partition: str | None = None,
    account: str | None = None,
    qos: str | None = None,
) -> Path:
    """Generate a synthetic set from a trained GAN, VAE or other generative model.

    Returns `out`, and raises `UserError` for what you can put right.

    Args:
        run: The run of a generative model, such as the --out of `train gan`.
        count: How many images to generate.
        out: The folder to write. Repeating the command finishes or repairs it.
        seed: Random seed. Image i depends only on the model, this seed and i.
        mix: For a conditional model: equal, or CLASS=WEIGHT..., such as 0=2 4=1 (default: as
            trained).
        screen: Redraw near-copies of training images. Without it, a set may show patients.
        screen_poses: Also look for copies that are turned or zoomed. Without it, screening is
            faster.
        shard_size: Images per shard.
        plugin: A Python file that declares a method of your own. Repeat the flag for several files.
        workers: Total number of processes (default: one per GPU, and at least one per node).
        slurm: Submit to Slurm with this profile: a shipped name, such as cpu, or a TOML file.
        wait: Follow the Slurm job and exit with its result.
        dry_run: Check the inputs and print the plan and batch script; write nothing.
        nodes: Override the profile's number of nodes.
        gpus: Override the profile's GPUs per node.
        cpus: Override the profile's CPUs per node.
        memory: Override the profile's memory per node, such as 32G.
        time: Override the profile's time limit, such as 24:00:00.
        partition: Override the profile's partition.
        account: Override the profile's account.
        qos: Override the profile's quality of service.
    """


@runs_command
def degrade(
    *,
    data: str | Path,
    out: str | Path,
    kind: Literal["standard", "cataract", "blink", "dim"] = "standard",
    seed: int = 0,
    where: str | Sequence[str] | dict[str, Any] = {},
    workers: int | None = None,
    slurm: str | Path | None = None,
    wait: bool = False,
    dry_run: bool = False,
    nodes: int | None = None,
    gpus: int | None = None,
    cpus: int | None = None,
    memory: str | None = None,
    time: str | int | None = None,
    partition: str | None = None,
    account: str | None = None,
    qos: str | None = None,
) -> Path:
    """Degrade a set's photographs by a seeded model of poor light, blur and artefacts.

    Returns `out`, and raises `UserError` for what you can put right.

    Args:
        data: The set to degrade.
        out: The folder to write. Repeating the command finishes or repairs it.
        kind: `standard` is the published model, which enhancers train on. `cataract` adds haze,
            `blink` an eyelid's shadow and motion, and `dim` underexposure and floaters.
        seed: An image's degradation depends only on its id and this seed.
        where: Use only matching rows: COLUMN=VALUE[,VALUE]..., such as quality=good,usable
            split=test. The operators != < <= > >= work too, in quotes ('age>=50'), and leave out
            unknown values.
        workers: Total number of processes (default: one per GPU, and at least one per node).
        slurm: Submit to Slurm with this profile: a shipped name, such as cpu, or a TOML file.
        wait: Follow the Slurm job and exit with its result.
        dry_run: Check the inputs and print the plan and batch script; write nothing.
        nodes: Override the profile's number of nodes.
        gpus: Override the profile's GPUs per node.
        cpus: Override the profile's CPUs per node.
        memory: Override the profile's memory per node, such as 32G.
        time: Override the profile's time limit, such as 24:00:00.
        partition: Override the profile's partition.
        account: Override the profile's account.
        qos: Override the profile's quality of service.
    """


@runs_command
def enhance(
    run: str | Path,
    *,
    out: str | Path,
    strength: float = 1,
    data: str | Path | None = None,
    files: str | Path | Sequence[str | Path] = [],
    other_cohort: bool = False,
    plugin: str | Path | Sequence[str | Path] = [],
    where: str | Sequence[str] | dict[str, Any] = {},
    workers: int | None = None,
    slurm: str | Path | None = None,
    wait: bool = False,
    dry_run: bool = False,
    nodes: int | None = None,
    gpus: int | None = None,
    cpus: int | None = None,
    memory: str | None = None,
    time: str | int | None = None,
    partition: str | None = None,
    account: str | None = None,
    qos: str | None = None,
) -> Path:
    """Apply a trained enhancer to a set or to files of photographs, at their own size.

    Returns `out`, and raises `UserError` for what you can put right.

    Args:
        run: The folder that `train enhancer` wrote, or builtin:enhancer.
        out: The folder to write. Repeating the command finishes or repairs it.
        strength: How much of the enhancement to apply, from 0 (the input) to 1 (all of it).
        data: The set to read. Give this or --files.
        files: Photographs to read without a set: folders, zip or tar archives, or single files. The
            results keep their names and their size.
        other_cohort: State that none of these patients is one that the model was trained on,
            whatever their ids. Duplicates of its photographs are still left out, and the result
            records your statement.
        plugin: A Python file that declares a method of your own. Repeat the flag for several files.
        where: Use only matching rows: COLUMN=VALUE[,VALUE]..., such as quality=good,usable
            split=test. The operators != < <= > >= work too, in quotes ('age>=50'), and leave out
            unknown values.
        workers: Total number of processes (default: one per GPU, and at least one per node).
        slurm: Submit to Slurm with this profile: a shipped name, such as cpu, or a TOML file.
        wait: Follow the Slurm job and exit with its result.
        dry_run: Check the inputs and print the plan and batch script; write nothing.
        nodes: Override the profile's number of nodes.
        gpus: Override the profile's GPUs per node.
        cpus: Override the profile's CPUs per node.
        memory: Override the profile's memory per node, such as 32G.
        time: Override the profile's time limit, such as 24:00:00.
        partition: Override the profile's partition.
        account: Override the profile's account.
        qos: Override the profile's quality of service.
    """


@runs_command
def grade(
    run: str | Path,
    *,
    out: str | Path,
    save_set: bool = False,
    data: str | Path | None = None,
    files: str | Path | Sequence[str | Path] = [],
    other_cohort: bool = False,
    plugin: str | Path | Sequence[str | Path] = [],
    where: str | Sequence[str] | dict[str, Any] = {},
    workers: int | None = None,
    slurm: str | Path | None = None,
    wait: bool = False,
    dry_run: bool = False,
    nodes: int | None = None,
    gpus: int | None = None,
    cpus: int | None = None,
    memory: str | None = None,
    time: str | int | None = None,
    partition: str | None = None,
    account: str | None = None,
    qos: str | None = None,
) -> Path:
    """Classify photographs by quality, DR grade or another label, and score that where labelled.

    Returns `out`, and raises `UserError` for what you can put right.

    Args:
        run: builtin:quality, or a run of `train grader`.
        out: The folder to write. Repeating the command finishes or repairs it.
        save_set: Make --out a copy of the set too, with the predictions as a column such as
            predicted_quality, for use in --where and as training labels.
        data: The set to read. Give this or --files.
        files: Photographs to read without a set: folders, zip or tar archives, or single files. The
            results keep their names and their size.
        other_cohort: State that none of these patients is one that the model was trained on,
            whatever their ids. Duplicates of its photographs are still left out, and the result
            records your statement.
        plugin: A Python file that declares a method of your own. Repeat the flag for several files.
        where: Use only matching rows: COLUMN=VALUE[,VALUE]..., such as quality=good,usable
            split=test. The operators != < <= > >= work too, in quotes ('age>=50'), and leave out
            unknown values.
        workers: Total number of processes (default: one per GPU, and at least one per node).
        slurm: Submit to Slurm with this profile: a shipped name, such as cpu, or a TOML file.
        wait: Follow the Slurm job and exit with its result.
        dry_run: Check the inputs and print the plan and batch script; write nothing.
        nodes: Override the profile's number of nodes.
        gpus: Override the profile's GPUs per node.
        cpus: Override the profile's CPUs per node.
        memory: Override the profile's memory per node, such as 32G.
        time: Override the profile's time limit, such as 24:00:00.
        partition: Override the profile's partition.
        account: Override the profile's account.
        qos: Override the profile's quality of service.
    """


@runs_command
def segment(
    run: str | Path,
    *,
    out: str | Path,
    data: str | Path | None = None,
    files: str | Path | Sequence[str | Path] = [],
    other_cohort: bool = False,
    plugin: str | Path | Sequence[str | Path] = [],
    where: str | Sequence[str] | dict[str, Any] = {},
    workers: int | None = None,
    slurm: str | Path | None = None,
    wait: bool = False,
    dry_run: bool = False,
    nodes: int | None = None,
    gpus: int | None = None,
    cpus: int | None = None,
    memory: str | None = None,
    time: str | int | None = None,
    partition: str | None = None,
    account: str | None = None,
    qos: str | None = None,
) -> Path:
    """Find vessels, lesions or the disc in photographs, or the layer boundaries in OCT scans.

    Returns `out`, and raises `UserError` for what you can put right.

    Args:
        run: For photographs: builtin:vessels, builtin:lesions or a run of `train segmenter`. For
            OCT: a run of `train layers`, or the path of Rathke's model2D.mat for circular scans.
        out: The folder to write. Repeating the command finishes or repairs it.
        data: The set to read. Give this or --files.
        files: Photographs to read without a set: folders, zip or tar archives, or single files. The
            results keep their names and their size.
        other_cohort: State that none of these patients is one that the model was trained on,
            whatever their ids. Duplicates of its photographs are still left out, and the result
            records your statement.
        plugin: A Python file that declares a method of your own. Repeat the flag for several files.
        where: Use only matching rows: COLUMN=VALUE[,VALUE]..., such as quality=good,usable
            split=test. The operators != < <= > >= work too, in quotes ('age>=50'), and leave out
            unknown values.
        workers: Total number of processes (default: one per GPU, and at least one per node).
        slurm: Submit to Slurm with this profile: a shipped name, such as cpu, or a TOML file.
        wait: Follow the Slurm job and exit with its result.
        dry_run: Check the inputs and print the plan and batch script; write nothing.
        nodes: Override the profile's number of nodes.
        gpus: Override the profile's GPUs per node.
        cpus: Override the profile's CPUs per node.
        memory: Override the profile's memory per node, such as 32G.
        time: Override the profile's time limit, such as 24:00:00.
        partition: Override the profile's partition.
        account: Override the profile's account.
        qos: Override the profile's quality of service.
    """


@runs_command
def assess(
    sets: str | Path | Sequence[str | Path],
    *,
    out: str | Path,
    reference: str | Path | None = None,
    fovea: Literal["detect", "middle"] | str | Path = "detect",
    keep_flagged: bool = False,
    review: str | Path | None = None,
    edits: str | Path | None = None,
    input: str | Path | None = None,
    quality_grader: str | Path | None = None,
    dr_grader: str | Path | None = None,
    segmenters: str | Path | Sequence[str | Path] = [],
    segment: bool = True,
    runs: str | Path | Sequence[str | Path] = [],
    backbone: str = "facebook/dinov2-small",
    features: bool = True,
    cache: str | Path | None = None,
    sample: int = 5000,
    other_cohort: bool = False,
    plugin: str | Path | Sequence[str | Path] = [],
    where: str | Sequence[str] | dict[str, Any] = {},
    workers: int | None = None,
    slurm: str | Path | None = None,
    wait: bool = False,
    dry_run: bool = False,
    nodes: int | None = None,
    gpus: int | None = None,
    cpus: int | None = None,
    memory: str | None = None,
    time: str | int | None = None,
    partition: str | None = None,
    account: str | None = None,
    qos: str | None = None,
) -> Path:
    """Measure segmented photographs, synthetic sets, an enhanced set or the layers of OCT scans.

    Returns `out`, and raises `UserError` for what you can put right.

    Args:
        sets: Up to eight synthetic sets; or one segmented set, enhanced set or set of labelled
            scans.
        out: The folder to write. Repeating the command finishes or repairs it.
        reference: The real set. For an enhanced set, the clean one from which `degrade` made the
            input. For segmented OCT, the set with its B-scans and labels, if that has been moved.
        fovea: OCT: where to centre the ETDRS grid: `detect` (the foveal pit), `middle` (of the
            scan), or a table with the columns id, fovea_scan and fovea_column, for the volumes that
            it lists.
        keep_flagged: OCT: measure thickness in flagged B-scans too.
        review: OCT: a table that accepts or rejects single B-scans, such as scans.csv with its
            column `decision` filled in.
        edits: OCT: a folder from `export` in which you have corrected boundaries. Your lines are
            measured, and their B-scans are marked as edited.
        input: Enhanced set: the set that was enhanced. Images are paired by id.
        quality_grader: Enhanced set: builtin:quality or a run of `train grader`, to see how its
            verdicts move.
        dr_grader: Enhanced set: a run of `train grader --target dr_grade`, for the effect on DR
            grading.
        segmenters: Enhanced set: runs of `train segmenter`, for vessel Dice and new lesions
            (default: builtin:vessels and builtin:lesions, for sets of 256 px or more).
        segment: Enhanced set: run the segmenters, which take most of the time.
        runs: Synthetic sets: the runs that generated them, if those have been moved.
        backbone: Synthetic sets: DINOv2's weights, as a name on Hugging Face or a folder.
        features: Synthetic sets: measure KID, the Fréchet distance (FID on DINOv2), precision and
            recall.
        cache: Synthetic sets: where features are cached (default: ~/.cache/hpc-retina/features).
        sample: Synthetic sets: how many images of each set the metrics use. All are screened for
            copies.
        other_cohort: State that none of these patients is one that the model was trained on,
            whatever their ids. Duplicates of its photographs are still left out, and the result
            records your statement.
        plugin: A Python file that declares a method of your own. Repeat the flag for several files.
        where: Use only matching rows: COLUMN=VALUE[,VALUE]..., such as quality=good,usable
            split=test. The operators != < <= > >= work too, in quotes ('age>=50'), and leave out
            unknown values.
        workers: Total number of processes (default: one per GPU, and at least one per node).
        slurm: Submit to Slurm with this profile: a shipped name, such as cpu, or a TOML file.
        wait: Follow the Slurm job and exit with its result.
        dry_run: Check the inputs and print the plan and batch script; write nothing.
        nodes: Override the profile's number of nodes.
        gpus: Override the profile's GPUs per node.
        cpus: Override the profile's CPUs per node.
        memory: Override the profile's memory per node, such as 32G.
        time: Override the profile's time limit, such as 24:00:00.
        partition: Override the profile's partition.
        account: Override the profile's account.
        qos: Override the profile's quality of service.
    """


@runs_command
def compare(
    folders: str | Path | Sequence[str | Path],
    *,
    out: str | Path,
    data: str | Path | None = None,
    baseline: str | Path | None = None,
    names: str | Sequence[str] = [],
    measures: str | Sequence[str] = [],
    reference: str | Path | None = None,
    quality_grader: str | Path | None = None,
    dr_grader: str | Path | None = None,
    segment: bool = True,
    other_cohort: bool = False,
    plugin: str | Path | Sequence[str | Path] = [],
    where: str | Sequence[str] | dict[str, Any] = {},
    workers: int | None = None,
    slurm: str | Path | None = None,
    wait: bool = False,
    dry_run: bool = False,
    nodes: int | None = None,
    gpus: int | None = None,
    cpus: int | None = None,
    memory: str | None = None,
    time: str | int | None = None,
    partition: str | None = None,
    account: str | None = None,
    qos: str | None = None,
) -> Path:
    """Put assessments, gradings or runs into one table, as CSV, LaTeX and HTML.

    Returns `out`, and raises `UserError` for what you can put right.

    Args:
        folders: Results of `assess` or `grade`, runs or a search. Those that differ only by seed or
            fold share a row.
        out: The folder to write. Repeating the command finishes or repairs it.
        data: Score each grader, segmenter, layer model or enhancer on this set first (default: runs
            are compared by their validation figures and curves).
        baseline: The row that the others are compared with: its name, or one of its folders
            (default: the first row).
        names: A name for each row, in the order of the folders (default: from the folders' names).
            Rows that get one name become one row.
        measures: The columns of the LaTeX table, by their names in table.csv (default: the main
            ones).
        reference: For enhancers: the clean set from which `degrade` made --data.
        quality_grader: For enhancers: builtin:quality or a run of `train grader`, for the converted
            ratio.
        dr_grader: For enhancers: a run of `train grader --target dr_grade`, for the effect on DR
            grading.
        segment: For enhancers: also measure vessels and new lesions, which takes most of the time.
        other_cohort: State that none of these patients is one that the model was trained on,
            whatever their ids. Duplicates of its photographs are still left out, and the result
            records your statement.
        plugin: A Python file that declares a method of your own. Repeat the flag for several files.
        where: Use only matching rows: COLUMN=VALUE[,VALUE]..., such as quality=good,usable
            split=test. The operators != < <= > >= work too, in quotes ('age>=50'), and leave out
            unknown values.
        workers: Total number of processes (default: one per GPU, and at least one per node).
        slurm: Submit to Slurm with this profile: a shipped name, such as cpu, or a TOML file.
        wait: Follow the Slurm job and exit with its result.
        dry_run: Check the inputs and print the plan and batch script; write nothing.
        nodes: Override the profile's number of nodes.
        gpus: Override the profile's GPUs per node.
        cpus: Override the profile's CPUs per node.
        memory: Override the profile's memory per node, such as 32G.
        time: Override the profile's time limit, such as 24:00:00.
        partition: Override the profile's partition.
        account: Override the profile's account.
        qos: Override the profile's quality of service.
    """


@runs_command
def export(
    set: str | Path,
    *,
    out: str | Path,
    masks: bool = False,
    nifti: bool = False,
    columns: str | Sequence[str] = [],
    hide_names: bool = False,
    where: str | Sequence[str] | dict[str, Any] = {},
    workers: int | None = None,
    slurm: str | Path | None = None,
    wait: bool = False,
    dry_run: bool = False,
    nodes: int | None = None,
    gpus: int | None = None,
    cpus: int | None = None,
    memory: str | None = None,
    time: str | int | None = None,
    partition: str | None = None,
    account: str | None = None,
    qos: str | None = None,
) -> Path:
    """Write a set as PNG and CSV files, into a folder or one zip.

    Returns `out`, and raises `UserError` for what you can put right.

    Args:
        set: The set to export.
        out: The folder to write, or a file name ending in .zip.
        masks: Also write each photograph's field of view and other masks, or each B-scan's layers.
        nifti: OCT: write each volume and its layers as NIfTI files, for ITK-SNAP and 3D Slicer.
        columns: Further columns to export beside the standard ones, such as age. `source` also
            keeps the names of the source folders.
        hide_names: Replace every id and patient id with a code, for files that are named after
            patients.
        where: Use only matching rows: COLUMN=VALUE[,VALUE]..., such as quality=good,usable
            split=test. The operators != < <= > >= work too, in quotes ('age>=50'), and leave out
            unknown values.
        workers: Total number of processes (default: one per GPU, and at least one per node).
        slurm: Submit to Slurm with this profile: a shipped name, such as cpu, or a TOML file.
        wait: Follow the Slurm job and exit with its result.
        dry_run: Check the inputs and print the plan and batch script; write nothing.
        nodes: Override the profile's number of nodes.
        gpus: Override the profile's GPUs per node.
        cpus: Override the profile's CPUs per node.
        memory: Override the profile's memory per node, such as 32G.
        time: Override the profile's time limit, such as 24:00:00.
        partition: Override the profile's partition.
        account: Override the profile's account.
        qos: Override the profile's quality of service.
    """


@runs_command
def status(
    folders: str | Path | Sequence[str | Path] = [], *, as_json: bool = False
) -> list["JobStatus"]:
    """Show the state, progress and cause of failure of folders.

    Returns a `JobStatus` for each folder.

    Args:
        folders: The --out folders of commands, or folders above them (default: the current one).
        as_json: Print JSON, for scripts.
    """


@runs_command
def logs(
    folders: str | Path | Sequence[str | Path], *, lines: int = 40, follow: bool = False
) -> list[Path]:
    """Print the end of a job's log: that of the task that failed, or else the main one.

    Returns the paths of the logs that were printed.

    Args:
        folders: The --out folders of commands, or folders above them.
        lines: How many lines of the log to print.
        follow: Go on printing until the job has ended.
    """


@runs_command
def cancel(folders: str | Path | Sequence[str | Path]) -> list[Path]:
    """Stop the jobs that are making folders. Training saves a checkpoint and is not requeued.

    Returns the folders that were stopped.

    Args:
        folders: The --out folders of commands, or folders above them.
    """


@runs_command
def verify(folders: str | Path | Sequence[str | Path]) -> None:
    """Check checksums. Damaged shards are set aside, so that repeating a command rebuilds them.

    Raises `UserError` if anything is damaged.

    Args:
        folders: Sets or runs, or folders above them.
    """


@runs_command
def doctor(
    *,
    folder: str | Path = UNSET,
    patience: float = 10,
    backbone: str = "facebook/dinov2-small",
    slurm: str | Path | None = None,
) -> None:
    """Check this installation or, with --slurm, a profile and the nodes that it leads to.

    Raises `UserError` if anything that it finds would stop a job.

    Args:
        folder: Where your results will go; the nodes must see it (default: the current folder).
        patience: How many minutes to wait for the test job.
        backbone: The pretrained weights to look for.
        slurm: The Slurm profile to check. A short test job is submitted with it.
    """
