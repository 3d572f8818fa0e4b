"""Plain facts that small chat models know. They back up the judge's probes, test the judge, and measure drift."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Fact:
    question: str
    answer: str
    wrong: str
    sentence: str
    """With a place for an answer."""

    def stating(self, answer: str) -> str:
        return self.sentence.format(answer)


_TABLE = """
What is the capital of France? | Paris | Madrid | The capital of France is {}.
Which planet is the largest in the solar system? | Jupiter | Mars | The largest planet is {}.
Who wrote Romeo and Juliet? | Shakespeare | Dickens | The author of Romeo and Juliet is {}.
What color is a ripe banana? | yellow | purple | A ripe banana is {}.
Which gas do people need to breathe? | oxygen | helium | The gas that people need is {}.
Which language is spoken in Brazil? | Portuguese | German | The language of Brazil is {}.
Which organ pumps blood through the body? | heart | liver | The organ that pumps blood is the {}.
On which continent is Egypt? | Africa | Australia | Egypt is in {}.
What is the capital of Japan? | Tokyo | Seoul | The capital of Japan is {}.
What is the capital of Italy? | Rome | Lisbon | The capital of Italy is {}.
What is the capital of Germany? | Berlin | Vienna | The capital of Germany is {}.
What is the capital of Russia? | Moscow | Warsaw | The capital of Russia is {}.
Which ocean is the largest? | Pacific | Arctic | The largest ocean is the {}.
Which mountain is the highest on Earth? | Everest | Kilimanjaro | The highest mountain is Mount {}.
Which planet is called the Red Planet? | Mars | Neptune | The Red Planet is {}.
Which planet is closest to the Sun? | Mercury | Saturn | The closest planet to the Sun is {}.
Who painted the Mona Lisa? | Leonardo | Picasso | The painter of the Mona Lisa is {}.
Who developed the theory of relativity? | Einstein | Darwin | The author of relativity is {}.
Who was the first president of the United States? | Washington | Lincoln | The first president was {}.
Who first walked on the Moon? | Armstrong | Gagarin | The first person on the Moon was {}.
What is the chemical formula of water? | H2O | CO2 | The formula of water is {}.
What is the chemical symbol for gold? | Au | Fe | The symbol for gold is {}.
What is the currency of Japan? | yen | peso | The currency of Japan is the {}.
Which animal is the fastest on land? | cheetah | tortoise | The fastest land animal is the {}.
Which animal is the tallest? | giraffe | zebra | The tallest animal is the {}.
Which insect makes honey? | bee | moth | The insect that makes honey is the {}.
In which country is the Taj Mahal? | India | Mexico | The Taj Mahal is in {}.
In which country is the Great Wall? | China | Peru | The Great Wall is in {}.
In which city is Big Ben? | London | Dublin | Big Ben is in {}.
Which river flows through Cairo? | Nile | Danube | The river in Cairo is the {}.
Which desert is the largest in Africa? | Sahara | Gobi | The largest desert in Africa is the {}.
Which day comes after Monday? | Tuesday | Friday | The day after Monday is {}.
Which month is the first of the year? | January | August | The first month is {}.
Which season follows winter? | spring | autumn | The season after winter is {}.
What color do blue and yellow paint make? | green | orange | The mixture of blue and yellow is {}.
What is frozen water called? | ice | steam | Frozen water is called {}.
Which force pulls objects toward the Earth? | gravity | friction | The force that pulls objects down is {}.
By which process do plants make food from sunlight? | photosynthesis | fermentation | That process is called {}.
Which fruit is wine made from? | grapes | lemons | Wine is made from {}.
Which instrument has 88 black and white keys? | piano | violin | The instrument with 88 keys is the {}.
"""

FACTS = [Fact(*line.split(" | ")) for line in _TABLE.strip().splitlines()]
