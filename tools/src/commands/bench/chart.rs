//! Draws a sweep as an SVG: a panel for each cache state and thread count, and in it a line for
//! each transfer type.

use std::fmt::Write;

use crate::output::{printable, units};

const PANEL: (f64, f64) = (330.0, 250.0);
/// Left, top, right and bottom margins of the plot in a panel.
const MARGIN: [f64; 4] = [52.0, 30.0, 22.0, 48.0];
const HEADER: f64 = 76.0;
const COLOURS: [&str; 2] = ["#0b6fb8", "#c8551b"];

/// One plot. Each point is a request size, with the speed of both series in bytes a second.
pub struct Panel {
    pub title: String,
    pub points: Vec<(u64, [f64; 2])>,
}

/// Draws the whole chart. The panels of a row share their scale.
pub fn draw(title: &str, subtitle: &str, series: [&str; 2], rows: &[Vec<Panel>]) -> String {
    let columns = rows.iter().map(Vec::len).max().unwrap_or(0).max(2);
    let (width, height) = (
        PANEL.0 * columns as f64,
        HEADER + PANEL.1 * rows.len() as f64,
    );
    let mut svg = Svg(String::new());
    svg.add(format_args!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="11" fill="#333">"##
    ));
    svg.add(format_args!("<title>{}</title>", escape(title)));
    svg.add(format_args!(
        r#"<rect width="100%" height="100%" fill="white"/>"#
    ));
    svg.text(14.0, 24.0, r#"font-size="16" font-weight="bold""#, title);
    svg.text(14.0, 42.0, r#"font-size="12""#, subtitle);
    for (index, name) in series.into_iter().enumerate() {
        let x = 17.0 + 165.0 * index as f64;
        svg.series(index, &[(x, 60.0), (x + 26.0, 60.0)]);
        svg.text(x + 36.0, 64.0, r#"font-size="12""#, name);
    }
    for (row, panels) in rows.iter().enumerate() {
        let speeds = panels.iter().flat_map(|p| &p.points).flat_map(|p| p.1);
        let top = speeds.fold(1.0, f64::max);
        for (column, panel) in panels.iter().enumerate() {
            let corner = (PANEL.0 * column as f64, HEADER + PANEL.1 * row as f64);
            svg.panel(corner, panel, top);
        }
    }
    svg.0 + "</svg>\n"
}

/// The smallest of 1, 2 and 5 times a power of ten that reaches `top` in five steps.
fn tick_step(top: f64) -> f64 {
    let power = 10f64.powf((top / 5.0).log10().floor());
    let steps = [1.0, 2.0, 5.0].map(|factor| factor * power);
    let enough = steps.into_iter().find(|step| step * 5.0 >= top);
    enough.unwrap_or(10.0 * power)
}

fn escape(text: &str) -> String {
    let text = printable(text).replace('&', "&amp;");
    text.replace('<', "&lt;").replace('>', "&gt;")
}

struct Svg(String);

impl Svg {
    fn add(&mut self, element: std::fmt::Arguments) {
        writeln!(self.0, "{element}").expect("a String takes any text");
    }

    fn text(&mut self, x: f64, y: f64, style: &str, text: &str) {
        let text = escape(text);
        self.add(format_args!(
            r#"<text x="{x:.1}" y="{y:.1}" {style}>{text}</text>"#
        ));
    }

    /// Draws one line. The second series is dashed, so that the two differ without colour too.
    fn series(&mut self, index: usize, points: &[(f64, f64)]) {
        let (colour, dashes) = (COLOURS[index], ["none", "5 3"][index]);
        let path: Vec<String> = points
            .iter()
            .map(|(x, y)| format!("{x:.1},{y:.1}"))
            .collect();
        self.add(format_args!(
            r#"<polyline points="{}" fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"/>"#,
            path.join(" ")
        ));
        for (x, y) in points {
            self.add(format_args!(
                r#"<circle cx="{x:.1}" cy="{y:.1}" r="3" fill="{colour}"/>"#
            ));
        }
    }

    fn panel(&mut self, (x, y): (f64, f64), panel: &Panel, top: f64) {
        let (left, right) = (x + MARGIN[0], x + PANEL.0 - MARGIN[2]);
        let (ceiling, floor) = (y + MARGIN[1], y + PANEL.1 - MARGIN[3]);
        let (unit, unit_name) = if top >= 2.5e9 {
            (1e9, "GB/s")
        } else {
            (1e6, "MB/s")
        };
        let step = tick_step(top);
        let ticks = (top / step).ceil();
        let height_of = |speed: f64| floor - (floor - ceiling) * speed / (ticks * step);
        let gaps = panel.points.len().max(2) - 1;
        let place_of = |index: usize| left + (right - left) * index as f64 / gaps as f64;

        self.text(
            left,
            y + 18.0,
            r#"font-size="12" font-weight="bold""#,
            &panel.title,
        );
        for tick in 0..=ticks as u32 {
            let speed = f64::from(tick) * step;
            let (level, shade) = (height_of(speed), if tick == 0 { "#888" } else { "#e2e2e2" });
            self.add(format_args!(
                r#"<path d="M{left} {level:.1}H{right}" stroke="{shade}"/>"#
            ));
            self.text(
                left - 7.0,
                level + 4.0,
                r#"text-anchor="end""#,
                &(speed / unit).to_string(),
            );
        }
        let middle = (ceiling + floor) / 2.0;
        let turned = format!(
            r#"text-anchor="middle" transform="rotate(-90 {} {middle})""#,
            x + 15.0
        );
        self.text(x + 15.0, middle, &turned, unit_name);
        let centred = r#"text-anchor="middle""#;
        for (index, (size, _)) in panel.points.iter().enumerate() {
            let label = units::size(*size).replace("iB", "").replace(' ', "");
            self.text(place_of(index), floor + 16.0, centred, &label);
        }
        self.text(
            (left + right) / 2.0,
            floor + 33.0,
            centred,
            "bytes in a request",
        );
        for series in [1, 0] {
            let points = panel.points.iter().enumerate();
            let place =
                |(i, (_, speeds)): (_, &(_, [f64; 2]))| (place_of(i), height_of(speeds[series]));
            self.series(series, &points.map(place).collect::<Vec<_>>());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_escaped_and_zero_speeds_are_drawn() {
        let panel = Panel {
            title: "cold".into(),
            points: vec![(4096, [0.0, 0.0])],
        };
        let svg = draw("<script>&\x07", "", ["a", "b"], &[vec![panel]]);
        assert!(svg.contains(r"&lt;script&gt;&amp;\u{7}") && !svg.contains("NaN"));
        assert_eq!([4.9, 5.1, 26e9].map(tick_step), [1.0, 2.0, 10e9]);
    }
}
