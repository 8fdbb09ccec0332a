//! A terminal emulator for the escape sequences that `top` should send. It panics at any other.

pub struct Screen {
    pub rows: Vec<Vec<(char, Pen)>>,
    pub is_alternate: bool,
    pub hides_cursor: bool,
    cursor: (usize, usize),
    pen: Pen,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Pen {
    /// An index into the terminal's palette.
    pub colour: Option<usize>,
    pub is_bold: bool,
    pub is_dim: bool,
}

impl Screen {
    pub fn after(output: &str, columns: usize, rows: usize) -> Self {
        let mut screen = Self {
            rows: vec![vec![(' ', Pen::default()); columns]; rows],
            is_alternate: false,
            hides_cursor: false,
            cursor: (0, 0),
            pen: Pen::default(),
        };
        // The output may end within a sequence.
        let mut parts = output.trim_end_matches('\x1b').split("\x1b[");
        screen.print(parts.next().unwrap());
        for part in parts {
            if let Some(end) = part.find(|c: char| c.is_ascii_alphabetic()) {
                screen.execute(&part[..end], &part[end..=end]);
                screen.print(&part[end + 1..]);
            }
        }
        screen
    }

    pub fn text(&self) -> String {
        let line = |row: &Vec<(char, Pen)>| String::from_iter(row.iter().map(|cell| cell.0)) + "\n";
        self.rows.iter().map(line).collect()
    }

    fn print(&mut self, text: &str) {
        for c in text.chars() {
            assert!(!c.is_control(), "{text:?}");
            let (row, column) = self.cursor;
            if let Some(cell) = self.rows.get_mut(row).and_then(|row| row.get_mut(column)) {
                *cell = (c, self.pen);
            }
            self.cursor.1 += 1;
        }
    }

    fn execute(&mut self, parameters: &str, command: &str) {
        let numbers = Vec::from_iter(parameters.split(';').flat_map(str::parse::<usize>));
        match (parameters, command) {
            ("?1049", _) => self.is_alternate = command == "h",
            ("?25", _) => self.hides_cursor = command == "l",
            ("2", "J") => self.rows.iter_mut().flatten().for_each(|it| it.0 = ' '),
            (_, "H") => self.cursor = (numbers[0] - 1, numbers[1] - 1),
            (_, "m") => self.pen.change(&numbers),
            _ => panic!("the unknown sequence {parameters}{command}"),
        }
    }
}

impl Pen {
    fn change(&mut self, numbers: &[usize]) {
        match *numbers {
            [] | [0] => *self = Self::default(),
            [1] => self.is_bold = true,
            [2] => self.is_dim = true,
            [22] => (self.is_bold, self.is_dim) = (false, false),
            [38, 5, colour] | [38, 5, colour, 49] => self.colour = Some(colour),
            [39] | [39, 49] => self.colour = None,
            [49] | [59] => {}
            _ => panic!("the unknown attributes {numbers:?}"),
        }
    }
}
