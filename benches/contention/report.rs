//! The table and the chart.

use std::fmt::Write;
use std::path::Path;
use std::{fs, io};

use crate::contenders::{BARE_CAS, Contender, GOVERNOR, PEERS, TSC_READ};
use crate::support::is_lto_build;

/// Those that are not tickbucket's.
const OTHERS: [Contender; 6] = [GOVERNOR, PEERS[0], PEERS[1], PEERS[2], BARE_CAS, TSC_READ];

pub struct Row {
    pub case: &'static str,
    pub contender: &'static str,
    pub threads: usize,
    pub calls_per_second: f64,
    pub times_governor: f64,
    /// The 50th, 99th and 99.9th percentiles.
    pub latency_nanos: [f64; 3],
    pub p99_times_governor: f64,
    /// Of all calls, the share of the thread that made the fewest, and the most.
    pub least_share: f64,
    pub most_share: f64,
    pub granted_share: f64,
}

pub fn write(rows: &[Row], handle_scaling: &[(usize, f64)]) -> io::Result<()> {
    let name = if is_lto_build() { "contention-lto" } else { "contention" };
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    fs::create_dir_all(&folder)?;
    let mut table = table(rows);
    for (threads, times) in handle_scaling {
        table += &format!(
            "\nHandles on {threads} threads make {times:.2} times the checks of one thread.\n"
        );
    }
    fs::write(folder.join("table.md"), &table)?;
    fs::write(folder.join("contention.svg"), chart(rows))?;
    println!("\n{table}\nThe table and its chart are in {}", folder.display());
    Ok(())
}

fn table(rows: &[Row]) -> String {
    let mut table = String::from(
        "| Case | Limiter | Threads | M calls/s | × governor | p50 ns | p99 ns | p99 × governor | p99.9 ns | Thread shares | Granted |\n\
         |---|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|\n",
    );
    for row in rows {
        let Row {
            case,
            contender,
            threads,
            times_governor,
            p99_times_governor,
            latency_nanos: [p50, p99, p999],
            ..
        } = row;
        let [least, most, granted] =
            [row.least_share, row.most_share, row.granted_share].map(|share| share * 100.0);
        let shares = if *threads > 1 { format!("{least:.0}–{most:.0} %") } else { String::new() };
        let millions = row.calls_per_second / 1e6;
        writeln!(
            table,
            "| {case} | {contender} | {threads} | {millions:.1} | {times_governor:.2} | {p50} | {p99} | {p99_times_governor:.2} | {p999} | {shares} | {granted:.0} % |"
        )
        .unwrap();
    }
    table
}

/// One panel of bars for each case, each on a scale of its own that starts at zero. They show the
/// paired ratios, since the machine's speed drifts from one row to the next.
fn chart(rows: &[Row]) -> String {
    const COLUMNS: usize = 2;
    const PANEL_WIDTH: usize = 430;
    const LINE_HEIGHT: usize = 17;
    const BAR_LEFT: usize = 180;
    const BAR_WIDTH: f64 = 135.0;

    let panels: Vec<&[Row]> = rows.chunk_by(|a, b| a.case == b.case).collect();
    let (mut body, mut bottoms) = (String::new(), [44; COLUMNS]);
    for panel in panels {
        let column = (0..COLUMNS).min_by_key(|column| bottoms[*column]).unwrap();
        let (left, y) = (16 + column * PANEL_WIDTH, &mut bottoms[column]);
        let fastest = panel.iter().map(|row| row.times_governor).fold(0.0, f64::max);
        *y += LINE_HEIGHT;
        writeln!(
            body,
            r#"<text x="{left}" y="{y}" font-weight="bold" font-size="13">{}</text>"#,
            panel[0].case
        )
        .unwrap();
        for same_threads in panel.chunk_by(|a, b| a.threads == b.threads) {
            *y += 6;
            let threads = same_threads[0].threads;
            let plural = if threads == 1 { "" } else { "s" };
            writeln!(body, r#"<text x="{left}" y="{}">{threads} thread{plural}</text>"#, *y + 12)
                .unwrap();
            for row in same_threads {
                let (x, text_y, width) =
                    (left + BAR_LEFT, *y + 12, BAR_WIDTH * row.times_governor / fastest);

                let colour = if OTHERS.iter().any(|(name, _)| *name == row.contender) {
                    "#9aa4af"
                } else {
                    "#0969da"
                };
                let (label_x, value_x, ratio) = (x - 6, x as f64 + width + 5.0, row.times_governor);
                writeln!(
                    body,
                    r#"<text x="{label_x}" y="{text_y}" text-anchor="end">{}</text><rect x="{x}" y="{y}" width="{width:.1}" height="14" fill="{colour}"/><text x="{value_x:.1}" y="{text_y}">{ratio:.2}×</text>"#,
                    row.contender
                )
                .unwrap();
                *y += LINE_HEIGHT;
            }
        }
        *y += 12;
    }
    let (width, height) = (COLUMNS * PANEL_WIDTH + 16, bottoms.into_iter().max().unwrap_or(0) + 4);
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12" fill="#1f2328">
<rect width="{width}" height="{height}" rx="6" fill="#fff"/>
<text x="16" y="28" font-size="13">Checks a second, as times governor's on as many threads, in paired runs. Blue is tickbucket. Each panel has its own scale.</text>
{body}</svg>
"##
    )
}
