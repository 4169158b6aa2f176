"""Vision: the model says how many circles a generated picture has, among some squares."""

from random import Random

import PIL.Image
from PIL import ImageDraw

from sapwood import Image, RewardChoice, SingleTurnEnv, Task
from sapwood.examples import recipe

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "How many circles are there? Answer with a number.<image>"  # text before the image is shared by all tasks
COUNTS = (1, 2, 3, 4, 5)
COLOURS = ("red", "green", "blue", "orange", "purple")
SIDE, GRID = 256, 4


def picture(circles: int, rng: Random) -> Image:
    """Each shape has a cell of a grid to itself, so that none hides another."""
    canvas, cell = PIL.Image.new("RGB", (SIDE, SIDE), "white"), SIDE // GRID
    pen = ImageDraw.Draw(canvas)
    for number, place in enumerate(rng.sample(range(GRID**2), circles + rng.randint(0, 2))):
        size = rng.randint(cell // 2, cell * 3 // 4)
        x, y = (cell * index + rng.randint(2, cell - size - 2) for index in divmod(place, GRID))
        (pen.ellipse if number < circles else pen.rectangle)((x, y, x + size, y + size), rng.choice(COLOURS))
    return Image(canvas)


class Counting(SingleTurnEnv):
    def __init__(self, *, pictures: int = 500) -> None:
        super().__init__(RewardChoice(name="exact_match"), holdout=0.4, choices=list(map(str, COUNTS)))
        self._pictures = pictures

    def tasks(self) -> list[Task]:
        tasks = []
        for number in range(self._pictures):
            count = COUNTS[number % len(COUNTS)]
            chat = [{"role": "user", "content": QUESTION, "images": [picture(count, Random(number))]}]
            tasks.append(Task(chat, count, row={"answer": count}))
        return tasks


if __name__ == "__main__":
    parser = recipe.flags(__doc__, iterations=60, batch_size=16, group_size=8, lr=1e-4, beta_kl=0.0, model=MODEL)
    own = {"env": "sapwood.examples.visual_counting:Counting", "model.image_size": 256, "loop.entropy_coef": 0.2}
    recipe.run("visual_counting", parser.parse_args(), own)
