// Sets what the files' last lines put in, and moves the template's own files into place.
const VERSION = "0.1.0";
let service = variable::get("service");
let broker = variable::get("broker");
let example = variable::get("example");
let feature = if broker == "webhook" { "" } else { broker };
let resource = if example { "orders" } else { "notes" };
let handler = `.on("payment.succeeded", crate::orders::payment_succeeded)`;

variable::set("feature", feature);
variable::set("default_features", if feature == "" { "default = []" } else { `default = ["${feature}"]` });
variable::set("broker_constant", `"${broker}";`);
variable::set("resource_module", `mod ${resource}`);
variable::set("resource_routes", `${resource}::routes`);
// Removing "\t" removes nothing.
variable::set("example_handler", if example { "\t" } else { handler });
variable::set("example_tests", if example { "\t" } else { "mod orders;\n" });
variable::set("bench_module", "pub mod bench;\n");
variable::set("faults_module", "pub mod faults;\n");
variable::set("interop_module", "pub mod interop;\n");
variable::set("soak_module", "pub mod soak;\n");
variable::set("lock_entry", if service == "order-service" { "\t" } else { `name = "${service}"` });
variable::set("newline", "\n");

file::rename("template/README.md", "README.md");
if !example {
    file::rename("template/starter/0004_notes.sql", "migrations/0004_notes.sql");
    file::rename("template/starter/notes.rs", "src/notes.rs");
    file::rename("template/starter/openapi.json", "tests/service/openapi.json");
    file::rename("template/starter/sample.rs", "xtask/src/sample.rs");
    for query in file::listdir("template/starter/queries") {
        file::rename(query, ".sqlx/query-" + query.split("query-")[-1]);
    }
}
file::write(".template.toml", [
    "# What made this project. docs/extending.md says how to take a later version.",
    "[values]",
    `template_version = "${VERSION}"`,
    `broker = "${broker}"`,
    `example = ${example}`,
]);
