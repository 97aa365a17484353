"""Each shipped recipe, on a miniature of its publisher's layout."""

import io

import openpyxl
import pytest


def workbook(*rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


ODIR_HEADER = ["ID", "Patient Age", "Left-Fundus", "Right-Fundus"]
ODIR_HEADER += ["Left-Diagnostic Keywords", "Right-Diagnostic Keywords", "D"]
ODIR_ROW = [7, 61, "7_left.jpg", "7_right.jpg", "cataract"]
ODIR_ROW += ["laser spot, moderate non proliferative retinopathy", 1]
ODIR_LEFT = {"patient": "7", "laterality": "left", "cataract": 1, "dr_grade": None}
ODIR_RIGHT = {"patient": "7", "cataract": 0, "dr_grade": 2, "patient_diabetes": 1}
DEEPDRID = "regular_fundus_images/regular-fundus-training"
DEEPDRID_TEST = "regular_fundus_images/Online-Challenge1&2-Evaluation"

LAYOUTS = [
    (
        "hrf",
        {"images/01_dr.JPG": {"patient": "01_dr", "diagnosis": "dr", "masks": 1}},
        {"manual1/01_dr.tif": "", "mask/01_dr_mask.tif": ""},
    ),
    (
        "stare",
        {"stare-images/im0001.ppm.gz": {"masks": 2}},
        {"labels-ah/im0001.ah.ppm.gz": "", "labels-vk/im0001.vk.ppm.gz": ""},
    ),
    (
        "chase-db1",
        {"Image_01R.jpg": {"patient": "01", "laterality": "right", "masks": 2}},
        {"Image_01R_1stHO.png": "", "Image_01R_2ndHO.png": ""},
    ),
    (
        "fives",
        {
            "train/Original/1_A.png": {"split": "train", "diagnosis": "amd", "masks": 1},
            "test/Original/1_A.png": {"split": "test", "masks": 1},
        },
        {"train/Ground truth/1_A.png": "", "test/Ground truth/1_A.png": ""},
    ),
    (
        "aptos",
        {
            "train_images/a1.png": {"dr_grade": 4, "split": None},
            "test_images/b2.png": {"dr_grade": None, "split": "test"},
        },
        {
            "train.csv": "id_code,diagnosis\na1,4",
            "sample_submission.csv": "id_code,diagnosis\nb2,0",
        },
    ),
    (
        "messidor",
        {"Base11/2005_PP.tif": {"messidor_grade": 3, "dr_grade": None}},
        {"Base11/Annotation_Base11.csv": "Image name,Retinopathy grade\n2005_PP.tif,3"},
    ),
    (
        "messidor-2",
        {
            "IMAGES/IM01.JPG": {
                "patient": "IM01",
                "laterality": "left",
                "dr_grade": 3,
                "quality": 0,
            },
            "IMAGES/IM02.JPG": {"patient": "IM01", "dr_grade": None, "quality": 2},
        },
        {
            "messidor-2.csv": "left;right\nIM01.JPG; IM02.JPG",
            "messidor_data.csv": "image_id,adjudicated_dr_grade,adjudicated_dme,"
            "adjudicated_gradable\nIM01.jpg,3,1,1\nIM02.jpg,,,0",
        },
    ),
    (
        "ddr",
        {
            "DR_grading/valid/007-1-0.jpg": {"dr_grade": 2, "quality": None, "masks": 0},
            "DR_grading/valid/007-2-0.jpg": {"dr_grade": None, "quality": 2, "split": "val"},
            "lesion_segmentation/valid/image/007-1-0.jpg": {"split": "val", "masks": 2},
        },
        {
            "DR_grading/valid.txt": "007-1-0.jpg 2\n007-2-0.jpg 5\n",
            "lesion_segmentation/valid/segmentation label/EX/007-1-0.tif": "",
            "lesion_segmentation/valid/segmentation label/MA/007-1-0.tif": "",
        },
    ),
    (
        "deepdrid",
        {
            f"{DEEPDRID}/Images/1/1_l1.jpg": {"patient": "1", "dr_grade": 3, "quality": 2},
            f"{DEEPDRID}/Images/1/1_r2.jpg": {"dr_grade": 4, "quality": 0, "split": "train"},
            f"{DEEPDRID_TEST}/Images/9/9_r1.jpg": {"patient": "9", "dr_grade": 1, "quality": 0},
        },
        {
            f"{DEEPDRID}/regular-fundus-training.csv": "patient_id,image_id,Overall quality,"
            "left_eye_DR_Level,right_eye_DR_Level,patient_DR_Level\n1,1_l1,0,3,,4\n1,1_r2,1,,4,4",
            f"{DEEPDRID_TEST}/Challenge1_labels.xlsx": workbook(
                ["image_id", "DR_Levels"], ["9_r1", 1]
            ),
            f"{DEEPDRID_TEST}/Challenge2_labels.xlsx": workbook(
                ["image_id", "Overall quality"], ["9_r1", 1]
            ),
        },
    ),
    (
        "brset",
        {
            "fundus_photos/img01.jpg": {
                "patient": "5",
                "laterality": "left",
                "quality": 2,
                "dr_grade": 1,
            }
        },
        {
            "labels_brset.csv": "image_id,patient_id,exam_eye,DR_ICDR,quality\n"
            "img01,5,2,1,Inadequate"
        },
    ),
    (
        "refuge",
        {
            "Training400/Non-Glaucoma/n0001.jpg": {"glaucoma": 0, "split": "train", "masks": 2},
            "REFUGE-Validation400/V0001.jpg": {"glaucoma": 0, "split": "val", "masks": 2},
            "Test400/T0001.jpg": {"glaucoma": 1, "split": "test", "masks": 2},
        },
        {
            "Annotation-Training400/Disc_Cup_Masks/Non-Glaucoma/n0001.bmp": "",
            "Annotation-Training400/Disc_Cup_Fovea_Illustration/Non-Glaucoma/n0001.jpg": "",
            "REFUGE-Validation400-GT/Disc_Cup_Masks/V0001.bmp": "",
            "REFUGE-Test-GT/Disc_Cup_Masks/G/T0001.bmp": "",
            "REFUGE-Validation400-GT/Fovea_locations.xlsx": workbook(
                ["ID", "ImgName", "Glaucoma Label"], [1, "V0001.jpg", 0]
            ),
            "REFUGE-Test-GT/Glaucoma_label_and_Fovea_location.xlsx": workbook(
                ["ID", "ImgName", "Label(Glaucoma=1)"], [1, "T0001.jpg", 1]
            ),
        },
    ),
    (
        "odir",
        {
            "Off-site Test Set/Images/7_left.jpg": ODIR_LEFT | {"split": "val"},
            "Off-site Test Set/Images/7_right.jpg": ODIR_RIGHT,
        },
        {
            "Off-site Test Set/Annotation/off-site test annotation (English).xlsx": workbook(
                ODIR_HEADER, ODIR_ROW
            )
        },
    ),
    (
        "odir",
        {"Training Images/7_left.jpg": ODIR_LEFT, "Training Images/7_right.jpg": ODIR_RIGHT},
        {"data.xlsx": workbook(ODIR_HEADER, ODIR_ROW), "preprocessed_images/7_left.jpg": ""},
    ),
]


@pytest.mark.parametrize(("dataset", "expected", "files"), LAYOUTS, ids=[one[0] for one in LAYOUTS])
def test_a_recipe_reads_its_publisher_s_layout(dataset, expected, files, catalogued):
    catalogue = catalogued(expected, files=files, dataset=dataset)
    read = {item.entry.name: item.labels | {"masks": len(item.masks)} for item in catalogue.items}
    assert read.keys() == expected.keys()
    for name, labels in expected.items():
        assert {column: read[name].get(column) for column in labels} == labels
    assert catalogue.problems == []
