"""The keys that this package adds to detectron2's config. Each has a row in ``roles.py``."""

from detectron2.config import CfgNode, get_cfg


def add_acfpn_config(cfg: CfgNode) -> None:
    """Add AC-FPN's keys, at the paper's values. Call it before ``cfg.merge_from_file``."""
    cfg.MODEL.ACFPN = CfgNode()

    cem = cfg.MODEL.ACFPN.CEM = CfgNode()
    cem.DILATIONS = [3, 6, 12, 18, 24]  # one path for each rate (Table XII)
    cem.DEFORMABLE = True  # the paths learn where to sample (Table VI)
    cem.DENSE = True  # a path reads the earlier paths too, not C5 alone (Table VII)
    cem.GLOBAL_CONTEXT = True  # the branch on C5's mean
    cem.MID_CHANNELS = 512  # a path's width after its 1x1 reduction; a multiple of 32
    cem.PATH_CHANNELS = 256  # the output width of each path and of the global branch
    cem.DROPOUT = 0.0  # on each path's output, in training only

    am = cfg.MODEL.ACFPN.AM = CfgNode()
    am.CXAM = True  # context attention: a gate from CEM's output (Table VIII)
    am.CNAM = True  # content attention: a gate from C5 (Table VIII)
    am.CXAM_CHANNELS = 128  # the width of CxAM's queries and keys
    am.CNAM_CHANNELS = 256  # the width of CnAM's queries and keys
    am.POOLING = "avg"  # "avg" or "max" over the affinities (Table IX)
    am.AFFINITY = "product"  # or, beyond the paper, "cosine", with the mean key taken from the keys
    am.STRENGTH = 1.0  # beyond the paper: a factor on the whole branch, beside C5's lateral

    # The network of build_timm_acfpn_backbone, by timm's name for it.
    cfg.MODEL.TIMM = CfgNode({"NAME": ""})
    # The regions of an image that LeanCascadeROIHeads trains masks on. 0: all with an object.
    cfg.MODEL.ROI_MASK_HEAD.BATCH_SIZE_PER_IMAGE = 0

    # "float32"; "reduced", the fastest 16-bit type that the device has; or "bfloat16".
    cfg.MODEL.PRECISION = "float32"
    cfg.MODEL.COMPILE = False  # run the backbone through torch.compile
    # "auto", the methods that are known to win on the device, or "none", stock layers alone. Either
    # may go on to switch single methods, as in "auto,-folded_norm".
    cfg.MODEL.SPEED_UPS = "auto"
    # The name of each class that the model predicts. Empty: those of DATASETS.TRAIN.
    cfg.MODEL.CLASS_NAMES = []
    # The name of each keypoint that the model predicts. Empty: they are not known.
    cfg.MODEL.KEYPOINT_NAMES = []
    # The share of the training images that is held out, and scored on in place of DATASETS.TEST.
    cfg.DATASETS.VAL_SPLIT = 0.0
    # Where a dataset is named by its path: its image folder. Empty: found from the labels' place.
    cfg.DATASETS.TRAIN_IMAGES = ""
    cfg.DATASETS.TEST_IMAGES = ""
    # On other data than COCO, flips, empty images and the limits on detections follow the data,
    # unless you set their keys. A run's saved config has it off.
    cfg.DATASETS.FIT_DEFAULTS = True
    # The image size, anchors, proposals, samples and length that a shipped config gives follow the
    # training data too. A run's saved config has it off.
    cfg.DATASETS.FIT_RECIPE = False
    # The limits on proposals and detections that you set. The others grow in a crowded image.
    cfg.TEST.FIXED_LIMITS = []
    # Show the model what 16-bit and transparent images hold. Off, as before release 0.3: 16 bits
    # are scaled from 0..65535, and alpha is dropped.
    cfg.INPUT.KEEP_CONTRAST = True
    # Scale jitter, as the least and the greatest factor, such as [0.7, 1.4]. An enlarged image is
    # cut to its usual size.
    cfg.INPUT.ZOOM = [1.0, 1.0]
    # Train, score and predict in overlapping tiles of this side, in the image's pixels. Each is
    # resized to INPUT.MIN_SIZE_TRAIN or MIN_SIZE_TEST. 0: whole images.
    cfg.INPUT.TILE = 0
    # The short and the long side of the largest training image, or of a tile. A run notes them.
    cfg.INPUT.TRAINED_ON = []
    cfg.SOLVER.OPTIMIZER = "SGD"  # or "AdamW", whose first beta is SOLVER.MOMENTUM
    cfg.SOLVER.BACKBONE_MULTIPLIER = 1.0  # on the rate of the pretrained network under the pyramid
    cfg.SOLVER.GATE_MULTIPLIER = 1.0  # on the rate of the gates' queries and keys
    cfg.SOLVER.MINUTES = 0.0  # a budget for the whole run, which sets MAX_ITER. 0: none
    cfg.SOLVER.SET_BY_BUDGET = []  # the keys that follow it: the step counts that you didn't type
    # The number of GPUs that a shipped config's batch is meant for. With fewer, train_net.py keeps
    # the images per GPU and scales the rate and the schedule. 0: the batch is used as it is.
    cfg.SOLVER.RECIPE_GPUS = 0


def default_config() -> CfgNode:
    """detectron2's defaults with AC-FPN's keys."""
    cfg = get_cfg()
    add_acfpn_config(cfg)
    return cfg
