// Java's clients. ../client_pool.rs describes the protocol on stdin and stdout.

import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import okhttp3.MediaType;
import okhttp3.OkHttp;
import okhttp3.OkHttpClient;
import okhttp3.Request;
import okhttp3.RequestBody;
import org.apache.hc.client5.http.impl.classic.HttpClients;
import org.apache.hc.core5.http.ContentType;
import org.apache.hc.core5.http.io.support.ClassicRequestBuilder;

record Target(String url, String authorization, String body) {}

Callable<Integer> createJdkClient(Target target) {
    var client = HttpClient.newHttpClient();
    var request = HttpRequest.newBuilder(URI.create(target.url()))
            .headers("Authorization", target.authorization(), "Content-Type", "application/json")
            .POST(HttpRequest.BodyPublishers.ofString(target.body()))
            .build();
    return () -> client.send(request, HttpResponse.BodyHandlers.ofString()).statusCode();
}

Callable<Integer> createApacheClient(Target target) {
    var client = HttpClients.createDefault();
    return () -> {
        var request = ClassicRequestBuilder.post(target.url())
                .setHeader("Authorization", target.authorization())
                .setEntity(target.body(), ContentType.APPLICATION_JSON)
                .build();
        return client.execute(request, response -> response.getCode());
    };
}

Callable<Integer> createOkHttpClient(Target target) {
    var client = new OkHttpClient();
    var request = new Request.Builder()
            .url(target.url())
            .header("Authorization", target.authorization())
            .post(RequestBody.create(target.body(), MediaType.get("application/json")))
            .build();
    return () -> {
        try (var response = client.newCall(request).execute()) {
            response.body().bytes();
            return response.code();
        }
    };
}

void printOutcome(Callable<Integer> client) {
    try {
        IO.println(client.call());
    } catch (Exception error) {
        IO.println(error.getClass().getSimpleName());
    }
}

void main(String[] arguments) {
    var library = arguments[0];
    var target = new Target(arguments[1], arguments[2], arguments[3]);
    var clients = new HashMap<String, Callable<Integer>>();
    IO.println(switch (library) {
        case "apache" -> HttpClients.class.getPackage().getImplementationVersion();
        case "okhttp" -> OkHttp.VERSION;
        default -> System.getProperty("java.version");
    });
    try (var executor = Executors.newCachedThreadPool()) {
        for (var index = IO.readln(); index != null; index = IO.readln()) {
            var client = clients.computeIfAbsent(index, _ -> switch (library) {
                case "apache" -> createApacheClient(target);
                case "okhttp" -> createOkHttpClient(target);
                default -> createJdkClient(target);
            });
            executor.execute(() -> printOutcome(client));
        }
    }
}
